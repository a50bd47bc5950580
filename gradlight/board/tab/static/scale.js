// The heat map's colours. Viridis, and blue to orange, read the same to colour-blind eyes.

import { clamp, element, extremes, format, isMissing, isNonFinite, isPositive } from "./util.js";

const VIRIDIS = [
  [68, 1, 84], [72, 40, 120], [62, 73, 137], [49, 104, 142], [38, 130, 142],
  [31, 158, 137], [53, 183, 121], [110, 206, 88], [181, 222, 43], [253, 231, 37],
];
const DIVERGING = {
  light: [[8, 62, 128], [66, 146, 198], [238, 238, 236], [240, 150, 50], [150, 60, 4]],
  dark: [[170, 220, 255], [56, 132, 196], [76, 79, 86], [206, 118, 30], [255, 214, 130]],
};
const NON_FINITE = [255, 61, 139, 255];
const ZERO = [12, 12, 14, 255];
const MISSING = [0, 0, 0, 0]; // the hatching behind the map shows through
const MOST_DECADES = { log: 12, signed: 3, ratio: 4 };
const FRACTION = /frac$|^(active|in_eval)$/;
const SIGNED_FRACTION = /^(share|cos)$/;
const OVER_ZERO = 2 ** 127; // stands for the ratio of a number to zero

const diverging = () => DIVERGING[document.body.classList.contains("dark") ? "dark" : "light"];

// A scale has its colours' `stops`, `place` from a value to between 0 and 1, the texts at its `ends`, and a `remark`.
// With `blackZero`, zero lies outside it.
function logScale({ least, most }) {
  const padding = Math.max(1 - Math.log10(most / least), 0) / 2;
  const high = Math.log10(most) + padding;
  const low = Math.max(Math.log10(least) - padding, high - MOST_DECADES.log);
  const floored = most / least > 10 ** MOST_DECADES.log;
  return {
    stops: VIRIDIS,
    place: (value) => (Math.log10(value) - low) / (high - low),
    ends: [(floored ? "≤ " : "") + format(10 ** low, 2), format(10 ** high, 2)],
    remark: floored ? `log scale; values go down to ${format(least, 2)}` : "log scale",
    blackZero: true,
  };
}

function signedLogScale({ least, most }) {
  const decades = clamp(Math.log10(most / least) + 1, 1, MOST_DECADES.signed);
  return {
    stops: diverging(),
    place: (value) => 0.5 + (Math.sign(value) * Math.max(1 + Math.log10(Math.abs(value) / most) / decades, 0)) / 2,
    ends: [format(-most, 2), format(most, 2)],
    remark: `log scale; grey is within ±${format(most / 10 ** decades, 2)}`,
    blackZero: true,
  };
}

function linearScale(low, high) {
  const stops = low < 0 ? diverging() : VIRIDIS;
  return {
    stops,
    place: (value) => (value - low) / (high - low),
    ends: [format(low, 2), format(high, 2)],
    remark: "linear scale",
  };
}

function ratioScale(panes) {
  const { least, most } = extremes(panes.map((values) => values.filter((value) => value !== OVER_ZERO)));
  const reach = clamp(Math.max(most, 1 / least), 2, 10 ** MOST_DECADES.ratio);
  const beyond = most > reach || panes.some((values) => values.includes(OVER_ZERO));
  return {
    stops: diverging(),
    place: (value) => 0.5 + Math.log(value) / Math.log(reach) / 2,
    ends: [`${1 / least > reach ? "≤ " : ""}${format(1 / reach, 2)}×`, `${beyond ? "≥ " : ""}${format(reach, 2)}×`],
    remark: "log scale; grey is 1×",
    blackZero: true,
  };
}

function absoluteScale(panes, statistic) {
  const range = extremes(panes);
  if (FRACTION.test(statistic)) return linearScale(0, 1);
  if (SIGNED_FRACTION.test(statistic)) return linearScale(-Math.max(range.most, 1), Math.max(range.most, 1));
  return range.low < 0 ? signedLogScale(range) : logScale(range);
}

// Of magnitudes. What is missing or not finite on either side stays so.
export function ratio(value, base) {
  if (isNonFinite(value) || isNonFinite(base)) return NaN;
  if (isMissing(value) || isMissing(base)) return -Infinity;
  return value === base ? 1 : Math.min(Math.abs(value / base), OVER_ZERO);
}

export const formatRatio = (value) => (value === OVER_ZERO ? "∞" : format(value) + (Number.isFinite(value) ? "×" : ""));

// Each row over its own median, which shows change in time where depth would drown it.
function relative(values, columns) {
  const result = values.map((value) => (isMissing(value) ? value : Math.abs(value)));
  for (let start = 0; start < values.length; start += columns) {
    const row = result.subarray(start, start + columns);
    const sorted = row.filter(isPositive).sort();
    row.forEach((value, i) => (row[i] = isPositive(value) ? value / sorted[sorted.length >> 1] : value));
  }
  return result;
}

// An image for each pane of the map, all on one scale. `mode` is "relative", "ratio", or null for the values themselves.
export function paint({ values, ratios, statistic, firsts, names }, mode) {
  let panes = values;
  if (mode === "relative") panes = values.map((own) => relative(own, firsts.length));
  if (mode === "ratio") panes = [ratios.values];
  const scale = mode ? ratioScale(panes) : absoluteScale(panes, statistic);
  const { stops } = scale;
  const ramp = Array.from({ length: 255 }, (_, index) => {
    const place = (index / 254) * (stops.length - 1);
    const below = Math.min(Math.floor(place), stops.length - 2);
    return [...stops[below].map((from, i) => from + (stops[below + 1][i] - from) * (place - below)), 255];
  });
  const colourOf = (value) => {
    if (!Number.isFinite(value)) return isMissing(value) ? MISSING : NON_FINITE;
    return value === 0 && scale.blackZero ? ZERO : ramp[Math.round(clamp(scale.place(value), 0, 1) * 254)];
  };
  const images = panes.map((own) => {
    const pixels = new ImageData(firsts.length, names.length);
    own.forEach((value, i) => pixels.data.set(colourOf(value), 4 * i));
    const image = element("canvas", { width: pixels.width, height: pixels.height });
    image.getContext("2d").putImageData(pixels, 0, 0);
    return image;
  });
  return { images, scale };
}

export function legend({ stops, ends, remark, blackZero }) {
  const ramp = element("span", { className: "ramp" });
  ramp.style.background = `linear-gradient(to right, ${stops.map((stop) => `rgb(${stop})`)})`;
  const swatch = (kind, text) => element("span", { className: `swatch ${kind}` }, text);
  return [
    element("span", { id: "range" }, ends[0], ramp, ends[1]),
    element("span", {}, remark),
    blackZero && swatch("zero", "zero"),
    swatch("nonfinite", "NaN or Inf"),
    swatch("missing", "none"),
  ];
}
