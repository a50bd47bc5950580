// The heat map's colours: viridis, which reads the same to colour-blind eyes and in grey.

import { clamp, isMissing, isNonFinite, isPositive, logRange } from "./util.js";

const STOPS = [
  [68, 1, 84], [72, 40, 120], [62, 73, 137], [49, 104, 142], [38, 130, 142],
  [31, 158, 137], [53, 183, 121], [110, 206, 88], [181, 222, 43], [253, 231, 37],
];
const NON_FINITE = [255, 61, 139, 255];
const ZERO = [12, 12, 14, 255];
const MISSING = [0, 0, 0, 0]; // the hatching behind the map shows through
const MOST_DECADES = 12;

const RAMP = Array.from({ length: 256 }, (_, index) => {
  const place = (index / 255) * (STOPS.length - 1);
  const below = Math.min(Math.floor(place), STOPS.length - 2);
  return [...STOPS[below].map((from, i) => from + (STOPS[below + 1][i] - from) * (place - below)), 255];
});

export const GRADIENT = `linear-gradient(to right, ${STOPS.map((stop) => `rgb(${stop})`)})`;

export function scaleFor(values) {
  const [low, high] = logRange([values]);
  const range = [Math.max(low, high - MOST_DECADES), high];
  const of = (value) => {
    if (isPositive(value)) return RAMP[Math.round(clamp((Math.log10(value) - range[0]) / (high - range[0]), 0, 1) * 255)];
    return isMissing(value) ? MISSING : isNonFinite(value) ? NON_FINITE : ZERO;
  };
  return { range, of };
}

// Each row over its own median, which shows change in time where depth would drown it.
export function relative(values, columns) {
  const result = values.slice();
  for (let start = 0; start < values.length; start += columns) {
    const row = result.subarray(start, start + columns);
    const sorted = row.filter(isPositive).sort();
    row.forEach((value, i) => (row[i] = isPositive(value) ? value / sorted[sorted.length >> 1] : value));
  }
  return result;
}
