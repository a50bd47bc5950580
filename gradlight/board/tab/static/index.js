// The Gradlight tab: the user's choices, and keeping the page true to them and to the runs.

import { loadStyle, onAddress, onTheme, readAddress, writeAddress } from "./address.js";
import { Controls, rowNoun } from "./controls.js";
import { layerPanel, replicasPanel } from "./details.js";
import { differencePanel, findingId, findingsPanels } from "./findings.js";
import { load } from "./load.js";
import { columnsFor } from "./map.js";
import { noMap, noRuns } from "./messages.js";
import { legend, paint } from "./scale.js";
import { ask } from "./server.js";
import { clamp, count, element, fill } from "./util.js";
import { Viewer } from "./viewer.js";

const [POLL_MS, QUICK_POLL_MS] = [3000, 200];

const state = readAddress();
const page = {};
const nothing = () => ({ runs: [], state: { ...state } });
let listing = null; // the server's runs
let loaded = nothing(); // what `load` gave, with the choices that it is for
let problem = null; // why the last load failed
let painted = {};
let scrolledTo = null; // the card that was last brought into view
let [poll, busy, outdated, lastSeries] = [0, false, false, null];

const isVisible = () => !document.hidden && document.body.clientWidth > 0;
const hasChosenRuns = (result) => result.state.run === state.run && result.state.versus === state.versus;

// Each choice is an entry in the browser's history, but a `series` of them, such as a filter's letters, is one.
function choose(changes, { replace = false, series = null } = {}) {
  for (const [name, value] of Object.entries(changes)) state[name] = value === null || value === "" ? null : String(value);
  writeAddress(state, { replace: replace || (series !== null && series === lastSeries) });
  lastSeries = series;
  update();
}

// One load runs at a time. Choices made meanwhile are loaded next.
async function update() {
  // Another run's charts never stand under this one's name, however long the server takes.
  if (!hasChosenRuns(loaded)) show(nothing());
  outdated = true;
  if (busy) return;
  page.app.ariaBusy = busy = true;
  while (outdated && isVisible()) {
    outdated = false;
    await loadAndShow();
  }
  [busy, page.app.ariaBusy] = [false, outdated];
}

async function loadAndShow() {
  let result;
  try {
    listing = await ask("runs", { poll });
    if (outdated) return;
    state.run ??= listing.newest; // and into the URL, so that a link keeps its run when a newer one appears
    if (isVisible()) writeAddress(state, { replace: true });
    const panes = state.versus && state.colour !== "ratio" ? 2 : 1;
    page.app.hidden = state.run === null; // the map's width is known only once it is shown
    result = await load({ ...state }, listing.runs, poll, columnsFor(page.viewer.node.clientWidth, panes));
    problem = null;
  } catch (error) {
    problem = error.message;
    result = JSON.stringify(loaded.state) === JSON.stringify(state) ? loaded : nothing();
  }
  if (hasChosenRuns(result)) show(result);
}

function show(result) {
  loaded = result;
  draw();
}

function draw() {
  if (!document.body.clientWidth) return;
  const { runs, overview, map, revision, difference, absent } = loaded;
  page.problem.hidden = !problem;
  page.problem.textContent = `${problem} The tab keeps trying${overview ? ", and what it shows may be out of date" : ""}.`;
  const empty = state.run === null && listing?.runs.length === 0;
  fill(page.empty, empty, () => [empty && noRuns(listing.logdir)]);
  const colour = loaded.state.colour === "ratio" && runs.length < 2 ? null : loaded.state.colour;
  page.controls.draw(listing?.runs ?? [], Object.entries(overview?.views ?? {}), map, colour);
  // What is drawn depends on these alone.
  const { clientWidth, clientHeight } = page.viewer.node;
  const look = [clientWidth, clientHeight, map?.firsts.length, document.body.className];
  const inputs = [loaded.state, revision, difference, absent, problem, look];
  drawPanels(inputs);
  fill(page.legend, inputs, () => drawMap(colour));
}

// Returns the legend.
function drawMap(colour) {
  const { runs, overview, map, flow, step, difference, loading } = loaded;
  page.meaning.textContent = (flow && map.meaning) || "";
  if (!flow) {
    page.viewer.say(noMap(loaded, listing?.logdir, problem));
    page.status.textContent = "";
    return [];
  }
  const theme = document.body.className;
  if (painted.map !== map || painted.colour !== colour || painted.theme !== theme)
    painted = { map, colour, theme, ...paint(map, colour) };
  const { findings, incidents } = overview;
  const { open, from, to } = loaded.state;
  const lasting = findings.find((finding) => findingId(finding, findings) === open && !finding.episode && finding.steps.length);
  page.viewer.draw(map, painted.images, {
    runs,
    flow,
    difference: difference?.place && difference,
    layer: flow.layer,
    step: loaded.state.step === null ? null : step,
    zoom: [Number(from ?? -Infinity), Number(to ?? Infinity)],
    episodes: [
      ...incidents.filter(({ earlier }) => !earlier).map(({ step }) => step),
      ...findings.filter(({ episode }) => episode).flatMap(({ steps }) => steps),
    ],
    layers: findings.flatMap((finding) => finding.layers),
    span: lasting && [lasting.steps[0], lasting.steps.at(-1)],
  });
  page.status.textContent = `${count(map.names.length, rowNoun(map.view))} · ${count(map.steps, "sampled step")}${loading ? " · reading…" : ""}`;
  return legend(painted.scale);
}

function drawPanels(inputs) {
  const { runs, overview, map, flow, layer, step, difference } = loaded;
  const cards = { open: loaded.state.open, show: reveal };
  fill(page.causes, [{ ...overview, revision: null }, difference, runs, cards.open], () => [
    difference && differencePanel(difference, runs, cards),
    ...(overview ? findingsPanels(overview, runs[1] ? `Findings in ${runs[0]}` : "Findings", cards) : []),
  ]);
  const width = page.details.clientWidth - 32;
  const shown = { runs, step, until: flow?.until, width, choose, statistic: map?.statistic, asked: loaded.state.layer };
  fill(page.details, [...inputs, width], () => (flow ? [layerPanel(layer, shown), replicasPanel(map, width)] : []));
  const open = page.causes.querySelector(".open");
  if (open && cards.open !== scrolledTo) {
    const { scrollTop, clientHeight } = page.causes;
    page.causes.scrollTop = clamp(scrollTop, open.offsetTop + open.offsetHeight + 8 - clientHeight, open.offsetTop - 8);
  }
  scrolledTo = open && cards.open;
}

function reveal(place) {
  choose({ ...place, peak: null, filter: null, colour: state.colour === "relative" ? null : state.colour });
  page.viewer.node.scrollIntoView({ block: "nearest" }); // in a narrow window, the cards stand below the map
}

function build() {
  [page.controls, page.viewer] = [new Controls(state, choose), new Viewer(state, choose)];
  [page.legend, page.status] = [element("span", { id: "legend" }), element("span", { id: "status" })];
  [page.causes, page.details] = [element("div", { className: "causes" }), element("div", { className: "details" })];
  [page.problem, page.empty] = [element("div", { id: "problem", role: "alert", hidden: true }), element("div")];
  const footer = element("footer", {}, page.legend, page.status);
  page.meaning = element("div", { id: "meaning" });
  const main = element("main", {}, page.controls.node, page.viewer.node, page.meaning, footer);
  page.app = element("div", { id: "app", hidden: true }, main, element("aside", {}, page.causes, page.details));
  document.body.replaceChildren(page.problem, page.empty, page.app);
}

export async function render() {
  await loadStyle();
  build();
  onTheme((isDark) => {
    document.body.classList.toggle("dark", isDark);
    draw();
  });
  onAddress(() => {
    Object.assign(state, readAddress());
    [lastSeries, poll] = [null, Date.now()];
    update();
  });
  new ResizeObserver(() => requestAnimationFrame(update)).observe(page.viewer.node);
  for (;;) {
    if (!busy) {
      poll = Date.now();
      await update();
    }
    await new Promise((resolve) => setTimeout(resolve, loaded.loading || !isVisible() ? QUICK_POLL_MS : POLL_MS));
  }
}
