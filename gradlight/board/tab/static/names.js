// Shortens the rows' names until they fit, so that no two read alike and each keeps its numbers.

const WORD = /\p{L}+/gu;
const NUMBER = /^\d+$/;

// Leaves out each module that is its parent's only child, as it tells no rows apart. With `leading`, only those that
// all names begin with are left out, but for the one that holds a numbered list.
function pruned(names, leading) {
  const paths = names.map((name) => name.split("."));
  const parentOf = (path, depth) => `${depth} ${path.slice(0, depth).join(".")}`;
  const children = new Map();
  for (const path of paths) {
    [...path, null].forEach((part, depth) =>
      children.set(parentOf(path, depth), (children.get(parentOf(path, depth)) ?? new Set()).add(part)),
    );
  }
  return paths.map((path) => {
    const isNeeded = (depth) =>
      depth === path.length - 1 || NUMBER.test(path[depth]) || children.get(parentOf(path, depth)).size > 1;
    const first = path.findIndex((_, depth) => isNeeded(depth) || (leading && NUMBER.test(path[depth + 1])));
    const parts = path.map((part, depth) => (leading || isNeeded(depth) ? part : "…")).slice(first);
    return parts.join(".").replace(/(\.…)+\./g, "…");
  });
}

// Cuts each word to `length` letters, or to as many more as it takes to tell it from the other words.
function abbreviated(names, length) {
  const known = [...new Set(names.flatMap((name) => name.match(WORD) ?? []))].sort();
  const shared = (word, other = "") => [...word].findIndex((letter, at) => letter !== other[at]);
  const short = new Map(
    known.map((word, at) => {
      const places = [shared(word, known[at - 1]), shared(word, known[at + 1])];
      return [word, places.includes(-1) ? word : word.slice(0, Math.max(length, ...places.map((place) => place + 1)))];
    }),
  );
  return names.map((name) => name.replace(WORD, (word) => short.get(word)));
}

export function shortened(names, fits) {
  const allFit = (labels) => fits(labels.reduce((a, b) => (b.length > a.length ? b : a), ""));
  let labels = names;
  for (const leading of [true, false]) {
    if (!allFit(labels)) labels = pruned(names, leading);
  }
  const whole = labels;
  for (const length of [6, 4, 3, 2, 1]) {
    if (!allFit(labels)) labels = abbreviated(whole, length);
  }
  return labels;
}
