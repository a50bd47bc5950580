// The small charts: curves on a log scale, and histograms.

import { box, colour, decades, element, format, isNonFinite, isPositive, label, logRange, surface } from "./util.js";

// Okabe and Ito's colour-blind-safe set.
const INKS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999"];
const [HEIGHT, LEFT, BOTTOM] = [112, 38, 18];

export function drawCurves(context, { x, y, width, height }, series, inks) {
  const range = logRange(series);
  const rise = (power) => y + height - 4 - ((power - range[0]) / (range[1] - range[0])) * (height - 8);
  for (const power of decades(range, height / 24)) {
    box(context, "line", x, Math.round(rise(power)), width, 1);
    label(context, format(10 ** power), x - 6, rise(power), "right");
  }
  series.forEach((values, index) => {
    const across = (i) => x + ((i + 0.5) / values.length) * width;
    context.beginPath();
    values.forEach((value, i) => {
      if (isNonFinite(value)) box(context, "bad", across(i) - 1, y, 2, height);
      if (!isPositive(value)) return;
      if (!isPositive(values[i - 1])) context.moveTo(across(i) - 1, rise(Math.log10(value)));
      context.lineTo(across(i), rise(Math.log10(value)));
    });
    Object.assign(context, { strokeStyle: inks[index % inks.length], lineWidth: 1.5, lineJoin: "round" });
    context.stroke();
  });
}

function figure(title, keys, width, ends, draw) {
  const canvas = element("canvas");
  const context = surface(canvas, width, HEIGHT);
  draw(context, { x: LEFT, y: 2, width: width - LEFT - 2, height: HEIGHT - BOTTOM - 2 });
  label(context, ends[0], LEFT, HEIGHT - 7);
  label(context, ends[1], width - 2, HEIGHT - 7, "right");
  return element("figure", {}, element("figcaption", {}, title, ...keys), canvas);
}

export function curves(title, named, steps, width) {
  const names = Object.keys(named);
  const keys = (names.length > 1 && names.length <= INKS.length ? names : []).map((name, index) => {
    const key = element("span", { className: "key" }, name);
    key.style.setProperty("--ink", INKS[index]);
    return key;
  });
  const draw = (context, area) => drawCurves(context, area, Object.values(named), INKS);
  return figure(title, keys, width, [`step ${steps[0]}`, `${steps.at(-1)}`], draw);
}

export function histogram(title, buckets, width, edge) {
  const tallest = Math.max(...buckets.map(([, , count]) => count), 1);
  return figure(title, [], width, [edge(buckets[0][0]), edge(buckets.at(-1)[1])], (context, area) => {
    const each = area.width / buckets.length;
    label(context, format(tallest, 2), area.x - 6, area.y + 6, "right");
    box(context, "line", area.x, area.y + area.height, area.width, 1);
    context.fillStyle = colour("accent");
    buckets.forEach(([, , count], i) => {
      const height = count ? Math.max((count / tallest) * area.height, 1) : 0;
      context.fillRect(area.x + i * each, area.y + area.height - height, Math.max(each - 1, 1), height);
    });
  });
}
