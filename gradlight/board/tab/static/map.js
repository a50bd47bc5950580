// The heat map of layer by step, with the global norm above it and the flow along depth beside it.

import { drawCurves } from "./charts.js";
import { box, clamp, colour, decades, element, format, isNonFinite, isPositive, label, logRange, surface } from "./util.js";

const [TOP, BOTTOM, FLOW, GAP] = [84, 24, 150, 18];

export class HeatMap {
  // `on` has pick(row, column), zoom(firstColumn, lastColumn) and unzoom().
  constructor(on) {
    this.canvas = element("canvas", { id: "map", role: "img", ariaLabel: "Heat map of layer by step" });
    this.tip = element("div", { className: "tip", hidden: true });
    this.band = element("div", { className: "band", hidden: true });
    this.node = element("div", { className: "map" }, this.canvas, this.band, this.tip);
    this.canvas.onmousedown = (event) => (this.pressed = this.cellAt(event));
    this.canvas.onmousemove = (event) => this.hover(event);
    this.canvas.onmouseleave = () => this.release();
    this.canvas.ondblclick = on.unzoom;
    this.canvas.onmouseup = (event) => {
      const [from, to] = [this.pressed, this.cellAt(event)];
      this.release();
      if (!from || !to) return;
      if (Math.abs(to.x - from.x) < 6 || from.column === to.column) on.pick(to.row, to.column);
      else on.zoom(Math.min(from.column, to.column), Math.max(from.column, to.column));
    };
  }

  release() {
    this.pressed = null;
    this.tip.hidden = this.band.hidden = true;
  }

  // At least two pixels a column, so that a one-step spike can be seen.
  get columns() {
    return Math.max(Math.floor((this.node.clientWidth - FLOW - GAP - 240) / 2), 50);
  }

  cellAt({ offsetX, offsetY }) {
    if (!this.data) return null;
    const { x, y, width, height } = this.area;
    const { names, firsts } = this.data;
    const row = Math.floor(((offsetY - y) / height) * names.length);
    const column = Math.floor(((offsetX - x) / width) * firsts.length);
    const inside = column >= 0 && column < firsts.length;
    return { x: offsetX, row: row >= 0 && row < names.length ? row : null, column: inside ? column : null };
  }

  hover(event) {
    const cell = this.cellAt(event);
    this.tip.hidden = !cell || (cell.row === null && cell.column === null);
    if (this.tip.hidden) return;
    const { names, firsts, lasts, values, norm } = this.data;
    const lines = [element("b", {}, cell.row === null ? "global norm" : names[cell.row])];
    if (cell.column !== null) {
      const [first, last] = [firsts[cell.column], lasts[cell.column]];
      const value = cell.row === null ? norm[cell.column] : values[cell.row * firsts.length + cell.column];
      lines.push(element("div", {}, `${first === last ? `step ${first}` : `peak of steps ${first}–${last}`}: ${format(value)}`));
    }
    this.tip.replaceChildren(...lines);
    const left = Math.min(event.offsetX + 14, this.node.clientWidth - this.tip.offsetWidth - 8);
    Object.assign(this.tip.style, { left: `${left}px`, top: `${event.offsetY + 14}px` });
    this.band.hidden = !this.pressed;
    if (this.pressed) {
      const [from, width] = [Math.min(this.pressed.x, cell.x), Math.abs(this.pressed.x - cell.x)];
      Object.assign(this.band.style, { left: `${from}px`, width: `${width}px`, height: this.canvas.style.height });
    }
  }

  // `marks` has the chosen step and layer, the flow at that step, and the findings and incidents.
  draw(data, shown, scale, marks) {
    const rows = data.names.length;
    const total = this.node.clientWidth;
    const rowHeight = clamp((this.node.clientHeight - TOP - BOTTOM - 4) / rows, 1, 44);
    const context = surface(this.canvas, total, TOP + rows * rowHeight + BOTTOM);
    const longest = data.names.reduce((a, b) => (b.length > a.length ? b : a), "global norm");
    const x = clamp(context.measureText(longest).width + 30, 120, 240);
    this.data = data;
    this.area = { x, y: TOP, width: total - x - FLOW - GAP, height: rows * rowHeight };
    this.across = (column) => x + (column / data.firsts.length) * this.area.width;
    this.down = (row) => TOP + row * rowHeight;
    label(context, "global norm", 4, 38);
    drawCurves(context, { ...this.area, y: 14, height: TOP - 24 }, [data.norm], [colour("accent")]);
    this.drawCells(context, shown, scale);
    this.drawAxes(context, rowHeight, marks.layer);
    this.drawFlow(context, rowHeight, marks.flow);
    this.drawMarks(context, rowHeight, marks);
  }

  drawCells(context, shown, scale) {
    const { x, y, width, height } = this.area;
    const tile = element("canvas", { width: 6, height: 6 }).getContext("2d");
    tile.fillStyle = colour("hatch");
    for (let i = 0; i < 6; i++) tile.fillRect(i, 5 - i, 1, 1);
    context.fillStyle = context.createPattern(tile.canvas, "repeat");
    context.fillRect(x, y, width, height);
    const image = new ImageData(this.data.firsts.length, this.data.names.length);
    shown.forEach((value, i) => image.data.set(scale.of(value), 4 * i));
    const cells = element("canvas", { width: image.width, height: image.height });
    cells.getContext("2d").putImageData(image, 0, 0);
    context.imageSmoothingEnabled = false;
    context.drawImage(cells, x, y, width, height);
  }

  drawAxes(context, rowHeight, chosen) {
    const { x, y, width, height } = this.area;
    const { names, firsts, lasts, stages } = this.data;
    const stride = Math.ceil(12 / rowHeight);
    const chosenRow = names.indexOf(chosen);
    names.forEach((name, row) => {
      if (row !== chosenRow && (row % stride || (chosenRow >= 0 && Math.abs(row - chosenRow) < stride))) return;
      let text = name;
      for (let cut = 1; context.measureText(text).width > x - 22; cut++) text = `…${name.slice(cut)}`;
      label(context, text, x - 12, this.down(row + 0.5), "right", row === chosenRow ? "accent" : "text");
    });
    const rough = Math.max(((lasts.at(-1) - firsts[0]) * 70) / width, 1);
    const tick = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((size) => size >= rough);
    let free = -Infinity;
    firsts.forEach((first, column) => {
      const round = Math.floor(lasts[column] / tick) * tick;
      const at = this.across(column + 0.5);
      if ((column > 0 && round <= lasts[column - 1]) || at < free) return;
      box(context, "muted", at, y + height, 1, 4);
      label(context, String(Math.max(round, first)), at, y + height + 13, "center");
      free = at + 48;
    });
    label(context, "step", x - 12, y + height + 13, "right");
    stages.forEach((stage, row) => {
      if (!stages.some(Boolean) || (row > 0 && stage === stages[row - 1])) return;
      if (row > 0) box(context, "page", x, this.down(row) - 1.5, width, 3);
      box(context, "page", x + width - 50, this.down(row), 50, 15);
      label(context, `stage ${stage}`, x + width - 4, this.down(row) + 8, "right", "text");
    });
  }

  drawFlow(context, rowHeight, flow) {
    if (!flow || flow.values.length !== this.data.names.length) return;
    const { y, height } = this.area;
    const [x, width] = [this.area.x + this.area.width + GAP, FLOW - 14];
    const [low, high] = logRange([flow.values]);
    const range = [low - 0.08 * (high - low), high];
    const reach = (power) => ((power - range[0]) / (range[1] - range[0])) * width;
    label(context, "flow along depth", x, y - 40);
    label(context, `at step ${flow.step}`, x, y - 26, "left", "text");
    for (const power of decades(range, 3)) {
      box(context, "line", Math.round(x + reach(power)), y - 4, 1, height + 4);
      label(context, format(10 ** power), x + reach(power), y - 10, "center");
    }
    const thickness = rowHeight > 5 ? Math.min(rowHeight - 2, 16) : rowHeight;
    flow.values.forEach((value, row) => {
      const length = isPositive(value) ? reach(Math.log10(value)) : isNonFinite(value) ? width : 0;
      box(context, isPositive(value) ? "accent" : "bad", x, this.down(row + 0.5) - thickness / 2, length, thickness);
    });
  }

  drawMarks(context, rowHeight, { flow, layer, findings, incidents }) {
    const { x, y, width, height } = this.area;
    const { names, firsts, lasts } = this.data;
    const columnOf = (step) => (step < firsts[0] ? -1 : lasts.findIndex((last) => last >= step));
    const episodes = [...incidents.map(({ step }) => step), ...findings.flatMap((f) => (f.episode ? f.steps : []))];
    for (const column of new Set(episodes.map(columnOf))) {
      if (column >= 0) label(context, "▼", this.across(column + 0.5), 7, "center", "bad");
    }
    const named = findings.flatMap((finding) => finding.layers);
    names.forEach((name, row) => {
      if (!named.some((other) => other === name || other.startsWith(`${name}.`))) return;
      box(context, "bad", x - 7, this.down(row), 4, Math.max(rowHeight, 3));
    });
    Object.assign(context, { strokeStyle: colour("text"), lineWidth: 1.5 });
    const [column, row] = [flow ? columnOf(flow.step) : -1, names.indexOf(layer)];
    if (column >= 0) context.strokeRect(this.across(column) - 1, y - 1, width / firsts.length + 2, height + 2);
    if (row >= 0) context.strokeRect(x - 1, this.down(row) - 1, width + 2, rowHeight + 2);
  }

  reveal(layer) {
    const row = this.data?.names.indexOf(layer) ?? -1;
    if (row >= 0) this.node.scrollTop = this.down(row) - this.node.clientHeight / 2;
  }
}
