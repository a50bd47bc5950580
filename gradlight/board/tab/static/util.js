// Helpers for the page. Text from a run only ever reaches the DOM as text nodes.

// Children that are null or false are left out.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null && child !== false));
  return node;
}

const drawnFrom = new WeakMap();

// Builds a node's children again only if `inputs` have changed, as that ends a selection of text. Focus is kept.
export function fill(node, inputs, children) {
  const key = JSON.stringify(inputs);
  if (drawnFrom.get(node) === key) return;
  drawnFrom.set(node, key);
  const focused = node.contains(document.activeElement) && document.activeElement.id;
  node.replaceChildren(...children().filter(Boolean));
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

export const note = (text, className = "note") => element("p", { className }, text);
export const section = (id, title, ...content) => element("section", { id }, element("h2", {}, title), ...content);
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");

// Numbers come as float32s in base64, those of one run after those of the other. Returns an array for each run.
export function floats(base64, runs = 1) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const size = bytes.length / 4 / runs;
  return Array.from({ length: runs }, (_, run) => new Float32Array(bytes.buffer, 4 * run * size, size));
}

// In the server's numbers, -Infinity means that nothing was written, and NaN a non-finite gradient.
export const isMissing = (value) => value === -Infinity;
export const isNonFinite = (value) => Number.isNaN(value) || value === Infinity;
export const isPositive = (value) => value > 0 && value < Infinity;
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export function format(value, digits = 3) {
  if (isMissing(value)) return "none";
  if (isNonFinite(value)) return "NaN or Inf";
  const size = Math.abs(value);
  if (size === 0 || (size >= 0.01 && size < 10000)) return String(Number(value.toPrecision(digits)));
  return value
    .toExponential(digits - 1)
    .replace(/\.?0+e/, "e")
    .replace("e+", "e");
}

// Of the finite values: the lowest, the highest, and the smallest and largest magnitude above zero.
export function extremes(series) {
  let [low, high, least] = [Infinity, -Infinity, Infinity];
  for (const values of series) {
    for (const value of values) {
      if (!Number.isFinite(value)) continue;
      if (value < low) low = value;
      if (value > high) high = value;
      if (value !== 0 && Math.abs(value) < least) least = Math.abs(value);
    }
  }
  if (low > high) [low, high] = [0, 0];
  return least === Infinity ? { low, high, least: 1, most: 1 } : { low, high, least, most: Math.max(high, -low) };
}

// The smallest of 1, 2, 5, 10, 20 and so on, or of their fractions, that is at least this large.
export const roundUp = (rough) =>
  [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((size) => size >= rough);
