// Where steps lie across the map. Distances follow the steps, but each column keeps enough width to be seen.

const LEAST_WIDTH = 4; // pixels

/**
 * The value at `x` of the line through these points, which is level beyond its ends.
 * @param {number[]} xs
 * @param {number[]} ys
 * @param {number} x
 */
function interpolated(xs, ys, x) {
  const after = xs.findIndex((each) => each >= x);
  if (after <= 0) return after ? ys[ys.length - 1] : ys[0];
  return ys[after - 1] + ((ys[after] - ys[after - 1]) * (x - xs[after - 1])) / (xs[after] - xs[after - 1]);
}

export class StepAxis {
  /**
   * @param {{firsts: number[], lasts: number[]}} columns the first and the last step of each
   * @param {number} width
   * @param {number[]} others steps that must be on the axis too, such as those after the last column
   */
  constructor({ firsts, lasts }, width, others = []) {
    const middles = firsts.map((first, column) => (first + lasts[column]) / 2);
    const gaps = middles.slice(1).map((middle, column) => middle - middles[column]);
    const margin = (gaps.toSorted((a, b) => a - b)[gaps.length >> 1] ?? 1) / 2;
    const [start, end] = [middles[0] - Math.min(margin, (gaps[0] ?? 1) / 2), middles[middles.length - 1] + margin];
    this.steps = [Math.min(start, ...others), start, ...middles, end, Math.max(end, ...others)];
    const perStep = width / (this.steps[this.steps.length - 1] - this.steps[0]);
    const least = Math.min(LEAST_WIDTH, width / middles.length / 2);
    let total = 0;
    const xs = this.steps.map((step, at) => {
      const isBetweenColumns = at > 2 && at < middles.length + 2;
      if (at) total += Math.max((step - this.steps[at - 1]) * perStep, isBetweenColumns ? least : 0);
      return total;
    });
    this.xs = xs.map((x) => (x * width) / total);
    this.centres = this.xs.slice(2, -2);
    const borders = this.centres.slice(1).map((centre, column) => (centre + this.centres[column]) / 2);
    this.edges = [this.xs[1], ...borders, this.xs[this.xs.length - 2]];
  }

  /** @param {number} step */
  at(step) {
    return interpolated(this.steps, this.xs, step);
  }

  /**
   * -1 before the first column, and their number after the last.
   * @param {number} x
   */
  columnAt(x) {
    return this.edges.findLastIndex((edge) => edge <= x);
  }
}
