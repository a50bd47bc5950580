// The bar of controls above the map.

import { element, fill, words } from "./util.js";

const VIEW_NAMES = { params: "parameters", act: "activations", input: "inputs", adam: "Adam's state", term: "loss terms", "checkup:parameters": "updates" };
const CHECKUP = "checkup:";
const ROW_NOUNS = { params: "parameter", blocks: "block", taps: "tap", replicas: "replica" };

const viewName = (view) => (Object.hasOwn(VIEW_NAMES, view) ? VIEW_NAMES[view] : view.startsWith(CHECKUP) ? words(view.slice(CHECKUP.length)) : view);
const groupOf = (view) => (Object.hasOwn(ROW_NOUNS, view) ? "Gradients" : view.startsWith(CHECKUP) ? "Check-ups" : "Signals");
export const rowNoun = (view) => (Object.hasOwn(ROW_NOUNS, view) ? ROW_NOUNS[view] : "row");

const option = (value, text = value) => element("option", { value }, text);

export class Controls {
  constructor(state, choose) {
    this.state = state;
    const select = (id, more = () => ({})) =>
      (this[id] = element("select", { id, onchange: ({ target }) => choose({ [id]: target.value, ...more(target.value) }) }));
    const field = (text, control) => element("label", {}, element("span", {}, text), control);
    this.filter = element("input", { id: "filter", type: "search", placeholder: "name" });
    this.filter.oninput = () => choose({ filter: this.filter.value }, { series: "filter" });
    this.unzoom = element("button", { id: "unzoom", onclick: () => choose({ from: null, to: null }) }, "All steps");
    // Choosing the run that is being compared with swaps the two.
    const swapped = (run) => ({ open: null, versus: run === state.versus ? state.run : state.versus });
    this.node = element(
      "header",
      {},
      field("Run", select("run", swapped)),
      field("Compare with", select("versus")),
      field("Rows", select("view")),
      field("Statistic", select("statistic")),
      field("Colour", select("colour")),
      field("Filter", this.filter),
      this.unzoom,
    );
  }

  // `views` pairs each view with its statistics. The map tells which of them are shown, as the state may name none.
  draw(runs, views, map, colour) {
    const { run, versus, filter, from, to } = this.state;
    const set = (select, value, inputs, options) => {
      fill(select, inputs, options);
      Object.assign(select, { value: value ?? "", disabled: !select.length });
    };
    const listed = [...new Set([...runs, run, versus])].filter((name) => name !== null);
    set(this.run, run, listed, () => listed.map((name) => option(name)));
    set(this.versus, versus, [listed, run], () => [
      option("", "no other run"),
      ...listed.map((name) => name !== run && option(name)),
    ]);
    const groups = [
      ...Map.groupBy(
        views.map(([view]) => view),
        groupOf,
      ),
    ];
    set(this.view, map?.view, groups, () =>
      groups.map(([label, own]) => element("optgroup", { label }, ...own.map((view) => option(view, viewName(view))))),
    );
    const statistics = views.find(([view]) => view === map?.view)?.[1] ?? [];
    set(this.statistic, map?.statistic, statistics, () => statistics.map((name) => option(name)));
    set(this.colour, colour, versus, () => [
      option("", "value"),
      option("relative", "relative to row"),
      versus && option("ratio", "ratio of runs"),
    ]);
    if (this.filter.value !== (filter ?? "")) this.filter.value = filter ?? "";
    this.unzoom.disabled = from === null && to === null;
  }
}
