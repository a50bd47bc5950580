// The small charts: curves and histograms.

import { box, colour, label, surface } from "./canvas.js";
import { element, extremes, format, isMissing, isNonFinite, roundUp } from "./util.js";

// The style sheet has Okabe and Ito's colour-blind-safe set. Of two runs, the first has the first colour.
const INKS = 7;
export const ink = (index) => `ink${index % INKS}`;
const [HEIGHT, LEFT, BOTTOM] = [104, 44, 18];

// `at` gives a value's place from 0 to 1, and `ticks` those to label, always with both ends. The axis is
// logarithmic if the values span decades, and zero then lies at its lower end. Bars need `fromZero`.
export function axisFor(series, { fromZero = false } = {}) {
  let { low, high, least, most } = extremes(series);
  const logarithmic = low >= 0 && most > 20 * least;
  if (logarithmic) [low, high] = [Math.log10(least) - (fromZero ? 0.3 : 0), Math.log10(most)];
  else if (fromZero) [low, high] = [Math.min(low, 0), Math.max(high, 0)];
  const stride = logarithmic ? Math.ceil((high - low) / 12) : roundUp(Math.max(high - low, most / 10) / 5);
  const first = Math.floor(low / stride);
  let strides = Math.max(Math.ceil(high / stride) - first, 1);
  if (logarithmic && strides > 3) strides += strides % 2; // so that the middle can be labelled
  return {
    at: (value) => Math.max(((logarithmic ? Math.log10(value) : value) / stride - first) / strides, 0),
    ticks(room) {
      let parts = Math.max(Math.min(Math.floor(room), strides), 1);
      while (strides % parts) parts--;
      const places = Array.from({ length: parts + 1 }, (_, part) => (first + (part * strides) / parts) * stride);
      return places.map((place) => (logarithmic ? 10 ** place : place));
    },
  };
}

export function drawGrid(context, { x, y, width, height }, axis, labelled = true) {
  for (const tick of axis.ticks(height / 18)) {
    const level = Math.round(y + (1 - axis.at(tick)) * height);
    box(context, "line", x, level, width, 1);
    if (labelled) label(context, format(tick), x - 6, level, "right");
  }
}

// `places` has each value's distance from the left. One that is not finite is a pink line from top to bottom.
export function drawCurve(context, { x, y, height }, axis, places, values, inkName) {
  const across = (i) => x + places[i];
  let joined = false;
  context.beginPath();
  values.forEach((value, i) => {
    if (isMissing(value)) return;
    if (isNonFinite(value)) box(context, "bad", across(i) - 1, y, 2, height);
    else {
      const level = y + (1 - axis.at(value)) * height;
      if (!joined) context.moveTo(across(i) - 1, level);
      context.lineTo(across(i), level);
    }
    joined = !isNonFinite(value);
  });
  Object.assign(context, { strokeStyle: colour(inkName), lineWidth: 1.4, lineJoin: "round", lineCap: "round" });
  context.stroke();
}

// Each value stands at the middle of its column's steps, and a line marks `step`. The first series lies on top.
function drawCurves(context, area, axis, series, { firsts, lasts, step }) {
  const [start, end] = stepsShown({ firsts, lasts, step });
  const place = (at) => (end > start ? (at - start) / (end - start) : 0.5) * area.width;
  const places = firsts.map((first, column) => place((first + lasts[column]) / 2));
  if (step !== undefined) box(context, "muted", area.x + place(step) - 0.5, area.y, 1, area.height);
  for (let index = series.length - 1; index >= 0; index--) drawCurve(context, area, axis, places, series[index], ink(index));
}

const stepsShown = ({ firsts, lasts, step }) => [Math.min(firsts[0], step ?? Infinity), Math.max(lasts.at(-1), step ?? 0)];

export function key(name, index) {
  const node = element("span", { className: "key" }, name);
  node.style.setProperty("--ink", `var(--${ink(index)})`);
  return node;
}

function figure(caption, width, ends, draw) {
  const canvas = element("canvas");
  const context = surface(canvas, width, HEIGHT);
  draw(context, { x: LEFT, y: 7, width: width - LEFT - 2, height: HEIGHT - BOTTOM - 8 });
  label(context, ends[0], LEFT, HEIGHT - 7);
  label(context, ends[1], width - 2, HEIGHT - 7, "right");
  return element("figure", {}, element("figcaption", {}, ...caption), canvas);
}

// `columns` has the `firsts` and `lasts` of their steps, and perhaps a `step` to mark.
export function curves(title, names, series, columns, width) {
  const keys = names.length > 1 && names.length <= INKS ? names.map(key) : [];
  const [start, end] = stepsShown(columns);
  return figure([title, ...keys], width, [`step ${start}`, `${end}`], (context, area) => {
    const axis = axisFor(series);
    drawGrid(context, area, axis);
    drawCurves(context, area, axis, series, columns);
  });
}

export function sparkline(series, columns, width) {
  const canvas = element("canvas");
  drawCurves(surface(canvas, width, 18), { x: 1, y: 2, width: width - 2, height: 14 }, axisFor(series), series, columns);
  return canvas;
}

export function histogram(title, buckets, width, edge, inkName) {
  const tallest = Math.max(...buckets.map(([, , count]) => count), 1);
  return figure([title], width, [edge(buckets[0][0]), edge(buckets.at(-1)[1])], (context, area) => {
    const each = area.width / buckets.length;
    label(context, format(tallest, 2), area.x - 6, area.y, "right");
    box(context, "line", area.x, area.y + area.height, area.width, 1);
    buckets.forEach(([, , count], i) => {
      const height = count ? Math.max((count / tallest) * area.height, 1) : 0;
      box(context, inkName, area.x + i * each, area.y + area.height - height, Math.max(each - 1, 1), height);
    });
  });
}
