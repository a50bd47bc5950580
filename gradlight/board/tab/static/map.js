// The heat map of layer by step, with the whole model's curves above it and the flow along depth beside it.

import { StepAxis } from "./axis.js";
import { badge, box, colour, label, surface } from "./canvas.js";
import { axisFor, drawCurve, drawGrid, ink } from "./charts.js";
import { shortened } from "./names.js";
import { clamp, element, format, isMissing, isNonFinite, roundUp } from "./util.js";

const [LANE, TITLE, BOTTOM, GAP, MARGIN, TALLEST_ROW] = [20, 16, 26, 16, 14, 40];

// The widths of the labels at their widest, and of the flow, which a narrow window does without.
const sides = (width) => ({ labels: clamp(0.3 * width, 120, 280), flow: width < 560 ? 0 : clamp(0.15 * width, 100, 150) });

// At least two pixels a column, so that a one-step spike can be seen.
export function columnsFor(width, panes) {
  const { labels, flow } = sides(width);
  return Math.max(Math.floor((width - labels - flow - GAP) / panes / 50), 2) * 25;
}

// `data` is the server's map, and `images` has its cells for each pane. `marks` has the `runs`, the chosen `layer` and
// `step`, the `flow` at that step, the `zoom`, and what to point out: `episodes`, `layers`, `span` and `difference`.
export class HeatMap {
  constructor(canvas, { width, height }, data, images, marks) {
    Object.assign(this, { data, marks });
    const rows = data.names.length;
    const strips = Math.max(data.strips.length, 1);
    this.strip = Math.floor(clamp((height - LANE - TITLE - BOTTOM - rows * TALLEST_ROW) / strips, 48, 96));
    this.top = LANE + (marks.runs.length > 1 ? TITLE : 0) + strips * this.strip + 4;
    this.rowHeight = clamp((height - this.top - BOTTOM - 1) / rows, 1, TALLEST_ROW);
    this.bottom = this.down(rows);
    this.context = surface(canvas, width, this.bottom + BOTTOM);
    const room = sides(width);
    const measure = (text) => this.context.measureText(text).width;
    this.labels = shortened(data.labels ?? data.names, (text) => measure(text) <= room.labels - MARGIN - 4);
    const longest = this.labels.reduce((a, b) => (b.length > a.length ? b : a));
    this.left = Math.round(clamp(measure(longest) + MARGIN + 10, 120, room.labels));
    this.paneWidth = Math.floor((width - this.left - room.flow - 4) / images.length) - (room.flow || images.length > 1 ? GAP : 0);
    this.panes = images.map((_, pane) => this.left + pane * (this.paneWidth + GAP));
    const ends = data.losses.flatMap(({ steps }) => [...steps.slice(0, 1), ...steps.slice(-1)]);
    this.axis = new StepAxis(data, this.paneWidth, ends);
    this.drawLabels();
    this.panes.forEach((x, pane) => {
      this.drawStrips(x, pane);
      this.drawCells(x, images[pane]);
      this.drawStages(x);
      this.drawSteps(x, this.drawChoice(x));
    });
    this.drawMarks();
    if (room.flow && marks.flow) this.drawFlow(width - room.flow - 2, room.flow - MARGIN);
  }

  down = (row) => this.top + row * this.rowHeight;

  // The column that holds a step, or -1 if it was not sampled.
  columnOf(step) {
    const column = this.data.lasts.findIndex((last) => last >= step);
    return this.data.firsts[column] <= step ? column : -1;
  }

  // A step's distance from the left of a pane, or null outside the zoom.
  across(step) {
    if (step < this.marks.zoom[0] || step > this.marks.zoom[1]) return null;
    return this.axis.centres[this.columnOf(step)] ?? this.axis.at(step);
  }

  // The left and the right edge of its column, which for a step with no column are one.
  edgesOf(step) {
    const column = this.columnOf(step);
    return column < 0 ? [this.axis.at(step), this.axis.at(step)] : this.axis.edges.slice(column, column + 2);
  }

  // `row` and `column` are null outside the cells. `nearest` is the closest column of the given pane.
  cellAt(x, y, pane = x >= this.panes[1] ? 1 : 0) {
    const { names, firsts } = this.data;
    const row = Math.floor((y - this.top) / this.rowHeight);
    const column = this.axis.columnAt(x - this.panes[pane]);
    const nearest = clamp(column, 0, firsts.length - 1);
    return { x, pane, nearest, row: row >= 0 && row < names.length ? row : null, column: column === nearest ? column : null };
  }

  drawLabels() {
    const { context, left, rowHeight } = this;
    const stride = Math.ceil(10.5 / rowHeight);
    const chosen = this.data.names.indexOf(this.marks.layer);
    context.save();
    if (stride * rowHeight < 13) context.font = context.font.replace("11px", "10px");
    this.labels.forEach((text, row) => {
      if (row !== chosen && (row % stride || (chosen >= 0 && Math.abs(row - chosen) < stride))) return;
      label(context, text, left - 12, this.down(row + 0.5), "right", row === chosen ? "accent" : "text", left - MARGIN);
    });
    context.restore();
    label(context, "step", left - 12, this.bottom + 14, "right");
  }

  // Side by side, each pane has its own run's curves. A single pane has those of all runs.
  drawStrips(x, pane) {
    const { context, paneWidth: width } = this;
    const { runs } = this.marks;
    const own = [...runs.keys()].filter((run) => this.panes.length === 1 || run === pane);
    if (runs.length > 1) {
      let at = x;
      for (const [text, inkName] of own.flatMap((run, i) => [...(i ? [["over", "muted"]] : []), [runs[run], ink(run)]])) {
        const most = width / own.length - 20;
        label(context, text, at, LANE + 6, "left", inkName, most);
        at += Math.min(context.measureText(text).width, most) + 5;
      }
    }
    this.data.strips.forEach(([name, series], index) => {
      const area = { x, y: this.top - (this.data.strips.length - index - 0.14) * this.strip, width, height: 0.66 * this.strip };
      const lines = name === "loss" ? this.data.losses : series.map((values) => ({ values }));
      const axis = axisFor(lines.map(({ values }) => values));
      if (!pane) label(context, name, x - 42, area.y + area.height / 2, "right", "text", x - 44);
      drawGrid(context, area, axis, !pane);
      for (const run of own.toReversed()) {
        const places = lines[run].steps?.map((step) => this.axis.at(step)) ?? this.axis.centres;
        drawCurve(context, area, axis, places, lines[run].values, ink(run));
      }
    });
  }

  drawCells(x, image) {
    const { context } = this;
    const area = [x, this.top, this.paneWidth, this.bottom - this.top];
    const tile = element("canvas", { width: 6, height: 6 }).getContext("2d");
    for (let i = 0; i < 6; i++) box(tile, "hatch", i, 5 - i, 1, 1);
    context.fillStyle = context.createPattern(tile.canvas, "repeat");
    context.fillRect(...area);
    context.imageSmoothingEnabled = false;
    const edges = this.axis.edges.map((edge) => Math.round(x + edge));
    for (let column = 0; column < image.width; column++)
      context.drawImage(image, column, 0, 1, image.height, edges[column], area[1], edges[column + 1] - edges[column], area[3]);
  }

  drawStages(x) {
    const { context, paneWidth } = this;
    const { stages } = this.data;
    if (!stages.some(Boolean)) return;
    stages.forEach((stage, row) => {
      if (row > 0 && stage === stages[row - 1]) return;
      if (row > 0) box(context, "page", x, this.down(row) - 1.5, paneWidth, 3);
      box(context, "page", x + paneWidth - 50, this.down(row), 50, 15);
      label(context, `stage ${stage}`, x + paneWidth - 4, this.down(row) + 8, "right", "text");
    });
  }

  // Wide columns are each labelled with their step, and narrow ones at round numbers. `taken` is left free.
  drawSteps(x, taken) {
    const { context } = this;
    const { firsts, lasts } = this.data;
    const room = context.measureText(String(lasts.at(-1))).width + 12;
    const usual = this.paneWidth / firsts.length;
    const tick = usual > 8 ? 1 : roundUp(Math.max(((lasts.at(-1) - firsts[0]) * 2.2 * room) / this.paneWidth, 1));
    const isEven = this.axis.edges.slice(1).every((edge, column) => edge - this.axis.edges[column] < 1.5 * usual);
    const stride = tick === 1 && isEven ? roundUp(Math.max(room / usual, 1)) : 1;
    let free = -Infinity;
    firsts.forEach((first, column) => {
      const round = Math.floor(lasts[column] / tick) * tick;
      const at = x + this.axis.centres[column];
      if (column % stride || (column > 0 && round <= lasts[column - 1]) || at < free) return;
      if (taken && at + room / 2 > taken[0] && at - room / 2 < taken[1]) return;
      box(context, "muted", Math.floor(at), this.bottom, 1, 4);
      label(context, String(Math.max(round, first)), Math.max(at, x + room / 2 - 12), this.bottom + 14, "center");
      free = at + room - 0.5;
    });
  }

  // Outlines the chosen row and column, or draws a line at a step that has no column. Returns where its label is.
  drawChoice(x) {
    const { context, top, bottom, paneWidth } = this;
    const outline = (...rectangle) => {
      Object.assign(context, { strokeStyle: colour("page"), lineWidth: 3 }).strokeRect(...rectangle);
      Object.assign(context, { strokeStyle: colour("text"), lineWidth: 1.25 }).strokeRect(...rectangle);
    };
    const row = this.data.names.indexOf(this.marks.layer);
    if (row >= 0) outline(x - 1.5, this.down(row) - 1.5, paneWidth + 3, this.rowHeight + 3);
    const { step, flow } = this.marks;
    const place = step === null ? null : this.across(step);
    if (place === null) return null;
    const [from, to] = this.edgesOf(step);
    const spare = to > from ? 2.5 : 0;
    outline(x + from - spare, top - 1.5, to - from + 2 * spare, bottom - top + 3);
    const text = flow?.step === null ? `${step}, not sampled` : String(step);
    return badge(context, text, x + place, bottom + 14, "text", [x - 4, x + paneWidth + 4]);
  }

  drawMarks() {
    const { context, left, paneWidth, rowHeight } = this;
    const { episodes, layers, span, difference, zoom } = this.marks;
    const { names } = this.data;
    if (span && span[0] <= zoom[1] && span[1] >= zoom[0]) {
      const [[from], [, to]] = span.map((step) => this.edgesOf(clamp(step, ...zoom)));
      box(context, "bad", left + from, LANE - 4, Math.max(to - from, 3), 3);
    }
    for (const place of new Set(episodes.map((step) => this.across(step)))) {
      if (place !== null) label(context, "▼", left + place, 9, "center", "bad");
    }
    // A block's row is marked if a finding names any of its parts.
    const named = new Set(layers.flatMap((layer) => layer.split(".").map((_, i, path) => path.slice(0, i + 1).join("."))));
    names.forEach((name, row) => named.has(name) && box(context, "bad", left - 8, this.down(row), 3, Math.max(rowHeight, 3)));
    if (!difference || this.across(difference.step) === null) return;
    const [place] = this.edgesOf(difference.step);
    const row = names.findIndex(
      (name) => `${difference.layer}.`.startsWith(`${name}.`) || name.startsWith(`${difference.layer}.`),
    );
    for (const x of this.panes) {
      const at = x + place;
      for (let y = LANE + TITLE; y < this.bottom; y += 8) {
        box(context, "page", at - 2, y, 4, 5);
        box(context, "good", at - 1, y, 2, 5);
      }
      if (row >= 0) box(context, "good", x - 4, this.down(row), 3, Math.max(rowHeight, 3));
    }
    const x = this.panes.at(-1);
    badge(context, "first difference", x + place, 9, "good", [x, x + paneWidth]);
  }

  drawFlow(x, width) {
    const { context, top, bottom, rowHeight } = this;
    const { step, until, values } = this.marks.flow;
    label(context, "along depth", x, top - 40);
    label(context, step === null ? "no sample here" : until > step ? `steps ${step}–${until}` : `at step ${step}`, x, top - 26, "left", "text");
    if (step === null) return;
    const axis = axisFor(values, { fromZero: true });
    const ticks = axis.ticks(width / 44);
    ticks.forEach((tick, index) => {
      const at = Math.round(x + axis.at(tick) * width);
      box(context, "line", at, top - 4, 1, bottom - top + 4);
      label(context, format(tick), at, top - 10, index === 0 ? "left" : index === ticks.length - 1 ? "right" : "center");
    });
    const thickness = (rowHeight > 5 ? Math.min(rowHeight - 2, 16) : rowHeight) / values.length;
    const zero = axis.at(0) * width;
    values.forEach((own, run) =>
      own.forEach((value, row) => {
        if (isMissing(value)) return;
        const [inkName, from, to] = isNonFinite(value) ? ["bad", 0, width] : [ink(run), zero, axis.at(value) * width];
        box(context, inkName, x + from, this.down(row + 0.5) + (run - values.length / 2) * thickness, to - from, thickness);
      }),
    );
  }
}
