// The Gradlight tab: its controls, its state, and keeping both up to date.

import { HeatMap } from "./map.js";
import { emptyState, findingsPanel, layerPanel, replicasPanel } from "./panels.js";
import { GRADIENT, relative, scaleFor } from "./scale.js";
import { ask, element, floats, format } from "./util.js";

const REFRESH_MS = 3000;
const MANY_PARAMETERS = 60; // with more, the map opens on blocks
const VIEW_NAMES = { params: "parameters", blocks: "blocks", taps: "taps", replicas: "replicas" };

// What the user chose. `from` and `to` are the zoom, and `at` is the steps that were clicked.
const state = { run: null, view: null, statistic: "norm", filter: "", relative: false, from: null, to: null, layer: null, at: null };
const loaded = { overview: null, map: null, flow: null, layer: null };
const page = {};
let newest = 0;

function choose(changes) {
  Object.assign(state, changes);
  return load().catch(showError);
}

function showError(error) {
  page.status.textContent = error.message;
}

async function load(overview = loaded.overview) {
  const turn = ++newest;
  if (overview?.run !== state.run) overview = { ...(await ask("overview", { run: state.run })), run: state.run };
  if (turn !== newest) return;
  const views = Object.keys(overview.views);
  if (!views.includes(state.view)) state.view = overview.params > MANY_PARAMETERS ? "blocks" : views[0];
  if (!overview.views[state.view]?.includes(state.statistic)) state.statistic = overview.views[state.view]?.[0] ?? "norm";
  const { run, view, statistic, filter, from, to, layer: name } = state;
  const query = { run, view, statistic, filter, from, to, name, columns: page.map.columns };
  let [map, flow, layer] = [null, null, null];
  if (view) {
    map = await ask("heat_map", query);
    Object.assign(map, { values: floats(map.values), norm: floats(map.norm) });
    const [first, last] = state.at ?? [map.lasts.at(-1), map.lasts.at(-1)];
    flow = await ask("flow", { ...query, from: first, to: last });
    flow = flow.step === null ? null : { ...flow, values: floats(flow.values) };
    if (map.names.includes(name)) layer = await ask("layer", { ...query, step: flow?.step ?? last ?? 0, columns: 300 });
  }
  if (turn !== newest) return;
  Object.assign(loaded, { overview, map, flow, layer });
  draw();
}

function setOptions(select, values, chosen, names = {}) {
  if ([...select.options].map((option) => option.value).join("\n") !== values.join("\n")) {
    select.replaceChildren(...values.map((value) => element("option", { value }, Object.hasOwn(names, value) ? names[value] : value)));
  }
  select.value = chosen;
}

function draw() {
  const { overview, map, flow, layer } = loaded;
  if (!overview) return;
  const findings = overview.findings.map((f) => ({ ...f, episode: ["spike", "nonfinite"].includes(f.kind) }));
  setOptions(page.view, Object.keys(overview.views), state.view, VIEW_NAMES);
  setOptions(page.statistic, overview.views[state.view] ?? [], state.statistic);
  page.unzoom.hidden = state.from === null;
  const drawable = Boolean(map?.values.length);
  page.map.canvas.hidden = page.legend.hidden = !drawable;
  page.status.textContent = drawable
    ? `${map.names.length} ${Object.hasOwn(VIEW_NAMES, state.view) ? VIEW_NAMES[state.view] : `rows of ${state.view}`} · ${overview.sampled} sampled steps${overview.loading ? " · reading…" : ""}`
    : state.filter ? "No layer matches the filter." : "Waiting for the first sampled step.";
  if (drawable) {
    const shown = state.relative ? relative(map.values, map.firsts.length) : map.values;
    const scale = scaleFor(shown);
    page.map.draw(map, shown, scale, { flow, layer: state.layer, findings, incidents: overview.incidents });
    [page.low.textContent, page.high.textContent] = scale.range.map((power) => format(10 ** power, 2) + (state.relative ? "×" : ""));
  }
  const width = page.details.clientWidth - 32;
  page.causes.replaceChildren(...findingsPanel({ ...overview, findings }, show));
  page.details.replaceChildren(layerPanel(state.layer, layer, width), ...(map ? replicasPanel(map, width) : []));
}

// Goes to a finding's or an incident's place on the map.
async function show({ kind, view, row, layers, steps, episode }) {
  const statistic = kind === "underflow" ? "underflow_frac" : "norm";
  const { firsts } = loaded.map ?? { firsts: [] };
  const reach = firsts.length > 1 ? firsts[1] - firsts[0] : 0; // an incident may fall between two sampled steps
  const at = episode ? [steps[0], steps[0] + Math.max(reach - 1, 0)] : null;
  const place = kind === "outlier_rank" ? { view: "replicas", layer: null } : { view, layer: row ?? layers[0] ?? null };
  page.filter.value = "";
  await choose({ ...place, statistic, filter: "", from: null, to: null, at });
  page.map.reveal(state.layer);
}

function build() {
  const select = (id, changes) => element("select", { id, onchange: ({ target }) => choose({ [id]: target.value, ...changes }) });
  const field = (text, control) => element("label", {}, element("span", {}, text), control);
  const swatch = (kind, text) => element("span", { className: `swatch ${kind}` }, text);
  const unzoom = () => choose({ from: null, to: null });
  page.run = select("run", { view: null, layer: null, at: null, from: null, to: null });
  page.view = select("view", { layer: null });
  page.statistic = select("statistic");
  page.filter = element("input", { id: "filter", type: "search", placeholder: "part of a name" });
  page.filter.oninput = () => choose({ filter: page.filter.value });
  const colours = element("select", { id: "colours" }, element("option", {}, "absolute"), element("option", {}, "relative to layer"));
  colours.onchange = () => choose({ relative: colours.selectedIndex === 1 });
  page.unzoom = element("button", { id: "unzoom", hidden: true, onclick: unzoom }, "All steps");
  page.map = new HeatMap({
    unzoom,
    zoom: (first, last) => choose({ from: loaded.map.firsts[first], to: loaded.map.lasts[last], at: null }),
    pick: (row, column) =>
      choose({
        layer: row === null ? state.layer : loaded.map.names[row],
        at: column === null ? state.at : [loaded.map.firsts[column], loaded.map.lasts[column]],
      }),
  });
  [page.low, page.high, page.status] = [element("span"), element("span"), element("span", { id: "status" })];
  const ramp = element("span", { className: "ramp" });
  ramp.style.background = GRADIENT;
  page.legend = element("span", { className: "legend" }, page.low, ramp, page.high);
  page.legend.append(swatch("zero", "zero"), swatch("nonfinite", "NaN or Inf"), swatch("missing", "no gradient"));
  const fields = { Run: page.run, Rows: page.view, Statistic: page.statistic, Colour: colours, Filter: page.filter };
  const bar = element("header", {}, ...Object.entries(fields).map(([text, control]) => field(text, control)), page.unzoom);
  const footer = element("footer", {}, page.legend, page.status, element("span", { className: "hint" }, "Click a cell · drag to zoom"));
  [page.causes, page.details] = [element("div", { className: "causes" }), element("div", { className: "details" })];
  page.app = element("div", { id: "app" }, element("main", {}, bar, page.map.node, footer), element("aside", {}, page.causes, page.details));
}

async function refresh() {
  const { runs, logdir } = await ask("runs");
  if (!runs.length) return document.body.replaceChildren(emptyState(logdir));
  if (!page.app.isConnected) document.body.replaceChildren(page.app);
  if (!runs.includes(state.run)) state.run = runs.at(-1);
  setOptions(page.run, runs, state.run);
  const run = state.run;
  const overview = { ...(await ask("overview", { run })), run };
  if (run === state.run && JSON.stringify(overview) !== JSON.stringify(loaded.overview)) await load(overview);
}

function followTheme() {
  const host = window.parent.document.body;
  const apply = () => {
    document.body.classList.toggle("dark", host.classList.contains("dark-mode"));
    draw();
  };
  new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  apply();
}

export async function render() {
  await new Promise((onload) => document.head.append(element("link", { rel: "stylesheet", href: "./style.css", onload })));
  build();
  followTheme();
  new ResizeObserver(draw).observe(page.map.node);
  for (;;) {
    if (!document.hidden && document.body.clientWidth) await refresh().catch(showError);
    await new Promise((resolve) => setTimeout(resolve, loaded.overview?.loading || !document.body.clientWidth ? 200 : REFRESH_MS));
  }
}
