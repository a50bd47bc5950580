// The map's place on the page, and what the pointer and the keyboard do there.

import { HeatMap } from "./map.js";
import { formatRatio, ratio } from "./scale.js";
import { clamp, element, format, isMissing } from "./util.js";

const LEAST_DRAG = 6; // pixels
const MOVES = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  PageUp: [-10, 0],
  PageDown: [10, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
};
const ALL_STEPS = { from: null, to: null };

export class Viewer {
  // `state` holds the user's choices, and `choose` changes them.
  constructor(state, choose) {
    Object.assign(this, { state, choose });
    const ariaLabel = "Heat map of layer by step. The arrow keys choose a cell, plus zooms in, and minus shows all steps.";
    this.canvas = element("canvas", { id: "map", role: "application", tabIndex: 0, ariaLabel });
    this.tip = element("div", { className: "tip", hidden: true });
    this.band = element("div", { className: "band", hidden: true });
    this.message = element("div", { id: "message" });
    this.node = element("div", { className: "map" }, this.canvas, this.band, this.tip, this.message);
    Object.assign(this.canvas, {
      onpointerdown: (event) => this.press(event),
      onpointermove: (event) => this.move(event),
      onpointerup: (event) => this.release(event),
      onpointercancel: () => this.rest(),
      onpointerleave: () => this.rest(),
      onclick: (event) => this.click(event),
      ondblclick: () => this.zoomOut(),
      onkeydown: (event) => this.key(event),
    });
  }

  draw(data, images, marks) {
    const before = this.map;
    [this.canvas.hidden, this.message.hidden] = [false, true];
    this.map = new HeatMap(this.canvas, { width: this.node.clientWidth, height: this.node.clientHeight }, data, images, marks);
    const row = data.names.indexOf(marks.layer);
    const outOfSight =
      Math.abs(this.map.down(row) - this.node.scrollTop - this.node.clientHeight / 2) > this.node.clientHeight / 2 - 10;
    if (row >= 0 && marks.layer !== before?.marks.layer && outOfSight)
      this.node.scrollTop = this.map.down(row) - this.node.clientHeight / 2;
  }

  // In place of the map.
  say(...content) {
    [this.map, this.canvas.hidden, this.message.hidden] = [null, true, false];
    this.message.replaceChildren(...content);
    this.rest();
  }

  rest() {
    this.pressed = null;
    this.tip.hidden = this.band.hidden = true;
  }

  cellAt({ clientX, clientY }) {
    const { left, top } = this.canvas.getBoundingClientRect();
    return this.map.cellAt(clientX - left, clientY - top, this.pressed?.pane);
  }

  stepsOf(column) {
    const { firsts, lasts } = this.map.data;
    return firsts[column] === lasts[column] ? `${firsts[column]}` : `${firsts[column]}-${lasts[column]}`;
  }

  press(event) {
    if (event.button !== 0) return;
    [this.pressed, this.dragged] = [this.cellAt(event), false];
    this.canvas.setPointerCapture(event.pointerId); // so that a drag may end anywhere
  }

  move(event) {
    if (!this.map) return;
    const cell = this.cellAt(event);
    this.showTip(cell, event);
    if (!this.pressed) return;
    const start = this.map.panes[cell.pane];
    const [from, to] = [this.pressed.x, cell.x].map((x) => clamp(x, start, start + this.map.paneWidth));
    this.band.hidden = false;
    Object.assign(this.band.style, {
      left: `${Math.min(from, to)}px`,
      width: `${Math.abs(to - from)}px`,
      height: `${this.map.bottom}px`,
    });
  }

  release(event) {
    if (!this.pressed) return;
    const [from, to] = [this.pressed, this.cellAt(event)];
    this.rest();
    this.dragged = Math.abs(to.x - from.x) >= LEAST_DRAG && from.nearest !== to.nearest;
    if (this.dragged) this.zoom(Math.min(from.nearest, to.nearest), Math.max(from.nearest, to.nearest));
  }

  // A zoom that reaches the last step goes on following a run that still trains.
  zoom(first, last) {
    const { firsts, lasts } = this.map.data;
    this.choose({ from: firsts[first], to: last >= lasts.length - 1 ? this.state.to : lasts[last] });
  }

  click(event) {
    if (this.dragged || event.detail > 1 || !this.map) return;
    const { row, column, pane } = this.cellAt(event);
    const { layer, step, peak } = this.state;
    const { names, firsts, ratios } = this.map.data;
    this.beforeClick = { layer, step, peak };
    const ofRatio = row !== null && ratios?.steps[0][row * firsts.length + column];
    const when = column !== null && { step: ratios && row !== null ? ofRatio : this.stepsOf(column), peak: pane ? "versus" : null };
    this.choose({ layer: row === null ? layer : names[row], ...when });
  }

  // The first click of a double click has chosen a cell, which is taken back.
  zoomOut() {
    if (this.state.from === null && this.state.to === null) return;
    const undone = this.beforeClick.layer !== this.state.layer || this.beforeClick.step !== this.state.step;
    this.choose({ ...this.beforeClick, ...ALL_STEPS }, { replace: undone });
  }

  // It goes by the state, as the map may not have caught up with the last key.
  key(event) {
    if (!this.map || event.ctrlKey || event.metaKey || event.altKey) return;
    const { data, marks } = this.map;
    const row = data.names.indexOf(data.names.includes(this.state.layer) ? this.state.layer : marks.layer);
    // In columns: the middle of the chosen step's, or the border between two if it was not sampled.
    const step = this.state.step === null ? data.lasts.at(-1) : parseInt(this.state.step);
    const place = data.lasts.filter((last) => last < step).length + (this.map.columnOf(step) < 0 ? 0 : 0.5);
    const within = (column) => clamp(column, 0, data.firsts.length - 1);
    if (Object.hasOwn(MOVES, event.key)) {
      const [down, right] = MOVES[event.key];
      const column = within(right > 0 ? Math.floor(place + 0.5) : Math.ceil(place - 1.5));
      const changes = down ? { layer: data.names[clamp(row + down, 0, data.names.length - 1)] } : { step: this.stepsOf(column) };
      this.choose(changes, { series: "keys" });
    } else if (event.key === "+" || event.key === "=") {
      const reach = Math.ceil(data.firsts.length / 4);
      this.zoom(within(Math.floor(place) - reach), within(Math.floor(place) + reach));
    } else if (event.key === "-") this.choose(ALL_STEPS);
    else return;
    event.preventDefault();
  }

  describe(row, column) {
    const { firsts, lasts, values, borrowed, ratios, strips, statistic } = this.map.data;
    const { runs } = this.map.marks;
    const isOneStep = firsts[column] === lasts[column];
    const when = isOneStep ? `step ${firsts[column]}` : `peak of steps ${firsts[column]}–${lasts[column]}`;
    if (row === null) return [when, ...strips.map(([name, series]) => `${name}: ${series.map((each) => format(each[column])).join(" and ")}`)];
    const cell = row * firsts.length + column;
    if (ratios) {
      const [step, ...own] = ratios.steps.map((steps) => steps[cell]);
      const others = own.flatMap((at, run) => (at === step || isMissing(at) ? [] : [`${runs[run]} is from step ${at}, its nearest`]));
      return [`step ${step}`, `ratio: ${formatRatio(ratios.values[cell])}`, ...others];
    }
    const lent = borrowed.map((steps) => (steps[column] === null ? "" : ` at step ${steps[column]}`));
    const lines = values.map((cells, run) => `${runs.length > 1 ? runs[run] : statistic}: ${format(cells[cell])}${lent[run]}`);
    const hasRatio = runs.length > 1 && isOneStep && !lent.join("");
    return [when, ...lines, ...(hasRatio ? [`ratio: ${formatRatio(ratio(values[0][cell], values[1][cell]))}`] : [])];
  }

  showTip({ row, column }, { clientX, clientY }) {
    this.tip.hidden = row === null && column === null;
    if (this.tip.hidden) return;
    const { names, labels } = this.map.data;
    const lines = column === null ? [] : this.describe(row, column);
    this.tip.replaceChildren(element("b", {}, (labels ?? names)[row] ?? ""), ...lines.map((line) => element("div", {}, line)));
    // Beside the pointer, on whichever side has room.
    const beside = (at, size, room) => `${Math.max(at + 14 + size < room ? at + 14 : at - 14 - size, 4)}px`;
    const { clientWidth, clientHeight } = document.documentElement;
    this.tip.style.left = beside(clientX, this.tip.offsetWidth, clientWidth);
    this.tip.style.top = beside(clientY, this.tip.offsetHeight, clientHeight);
  }
}
