// Stands in for server.js and address.js in a saved report, which holds some maps of one run and has no address.

import { floats } from "./util.js";

/**
 * @typedef {{view: string, statistic: string, names: string[], labels: string[] | null, stages: number[],
 *   firsts: number[], lasts: number[], counts: number[], values: string, strips: Record<string, string>,
 *   replicas: Record<string, string>}} StoredMap
 * @typedef {{view?: string | null, statistic?: string | null, filter?: string | null, name?: string | null,
 *   from?: string | number | null, to?: string | number | null, step?: number}} Query
 * @type {{run: string, overview: object, start: Record<string, string | null>, maps: StoredMap[],
 *   losses: {steps: number[], values: string}, blocks: Record<string, string[]>}}
 */
const stored = JSON.parse(document.getElementById("stored")?.textContent ?? "");

/** @param {number[]} values */
const packed = (values) => btoa(Array.from(new Uint8Array(Float32Array.from(values).buffer), (byte) => String.fromCharCode(byte)).join(""));

/**
 * @template T
 * @param {ArrayLike<T>} items
 * @param {number[]} places
 */
const pick = (items, places) => places.map((place) => items[place]);

/** NaN wins over any number, and any number over a missing one, which is -Infinity. @param {number[]} values */
function furthestFromZero(values) {
  const [high, low] = [Math.max(...values), Math.min(0, ...values.filter(Number.isFinite))];
  return low < 0 && -low > high ? low : high;
}

/**
 * The places of the items that pass the test.
 * @template T
 * @param {T[]} items
 * @param {(item: T, place: number) => boolean} test
 */
const where = (items, test) => items.flatMap((item, place) => (test(item, place) ? [place] : []));

/**
 * @param {StoredMap} map
 * @param {string} name
 */
const membersOf = (map, name) => (map.view === "blocks" ? (stored.blocks[name] ?? []) : []);

// The stored map that a query asks for, and those of its rows and columns.
class Part {
  /** @param {Query} query */
  constructor({ view, statistic, filter, name, from, to }) {
    const ofView = stored.maps.filter((each) => each.view === view);
    const map = ofView.find((each) => each.statistic === statistic) ?? ofView[0] ?? stored.maps[0];
    const matches = (/** @type {string} */ each) => `^${each.toLowerCase()}`.includes((filter ?? "").toLowerCase());
    this.map = map;
    this.zoom = [Number(from ?? -Infinity), Number(to ?? Infinity)];
    this.rows = where(map.names, (each) => [each, ...membersOf(map, each)].some(matches));
    this.columns = where(map.firsts, (first, column) => map.lasts[column] >= this.zoom[0] && first <= this.zoom[1]);
    const names = pick(map.names, this.rows);
    const isPart = (/** @type {string} */ each) => each.startsWith(`${name}.`) || each.startsWith(`${name}/`);
    this.name = name && (names.includes(name) ? name : (names.find(isPart) ?? names.findLast((each) => name.startsWith(`${each}.`))));
  }

  /**
   * @param {number[]} rows
   * @param {number[]} columns
   */
  cells(rows, columns) {
    const [values] = floats(this.map.values);
    return rows.flatMap((row) => columns.map((column) => values[row * this.map.firsts.length + column]));
  }

  heat_map() {
    const { map, rows, columns } = this;
    const narrowed = (/** @type {Record<string, string>} */ curves) =>
      Object.fromEntries(Object.entries(curves).map(([name, values]) => [name, packed(pick(floats(values)[0], columns))]));
    const losses = where(stored.losses.steps, (step) => step >= this.zoom[0] && step <= this.zoom[1]);
    return {
      ...map,
      names: pick(map.names, rows),
      labels: map.labels && pick(map.labels, rows),
      stages: pick(map.stages, rows),
      steps: pick(map.counts, columns).reduce((a, b) => a + b, 0),
      firsts: pick(map.firsts, columns),
      lasts: pick(map.lasts, columns),
      values: packed(this.cells(rows, columns)),
      borrowed: [columns.map(() => null)],
      strips: narrowed(map.strips),
      replicas: narrowed(map.replicas),
      losses: [{ steps: pick(stored.losses.steps, losses), values: packed(pick(floats(stored.losses.values)[0], losses)) }],
    };
  }

  flow() {
    const [column] = this.columns;
    if (column === undefined) return { step: null, layer: this.name ?? null, values: "" };
    const values = packed(this.cells(this.rows, [column]));
    return { step: this.map.firsts[column], until: this.map.lasts[column], layer: this.name ?? null, values };
  }

  /** @param {Query} query */
  layer(query) {
    const siblings = stored.maps.filter(({ view, names }) => view === this.map.view && names.includes(this.name ?? ""));
    const [firsts, lasts] = [pick(this.map.firsts, this.columns), pick(this.map.lasts, this.columns)];
    const statistics = siblings.map(({ view, statistic, names }) => {
      const own = new Part({ view, statistic });
      const row = own.cells([names.indexOf(this.name ?? "")], own.columns);
      const within = (/** @type {number} */ first, /** @type {number} */ last) =>
        pick(row, where(own.map.firsts, (from, column) => from <= last && own.map.lasts[column] >= first));
      const [value] = within(query.step ?? 0, query.step ?? 0);
      const curve = firsts.map((first, column) => furthestFromZero(within(first, lasts[column])));
      return [statistic, { curves: packed(curve), values: packed([value]), measured: [value !== undefined] }];
    });
    const members = stored.maps.some(({ view }) => view === "params") ? membersOf(this.map, this.name ?? "") : [];
    return { name: this.name, members, firsts, lasts, statistics: Object.fromEntries(statistics), histograms: [{}] };
  }
}

const latest = new Map();

/**
 * @param {"runs" | "overview" | "heat_map" | "flow" | "layer"} question
 * @param {Query} query
 */
export async function ask(question, query) {
  if (question === "runs") return { runs: [stored.run], newest: stored.run, logdir: "" };
  if (question === "overview") return stored.overview;
  const key = JSON.stringify(query);
  if (latest.get(question)?.key !== key) latest.set(question, { key, answer: new Part(query)[question](query) });
  return latest.get(question).answer;
}

export const readAddress = () => ({ ...stored.start });
export const writeAddress = () => {};
export const onAddress = () => {};
export const loadStyle = async () => {};

/** @param {(isDark: boolean) => void} listener */
export function onTheme(listener) {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  dark.addEventListener("change", () => listener(dark.matches));
  listener(dark.matches);
}
