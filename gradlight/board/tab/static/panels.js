// What stands beside the map: findings, incidents, replicas and the chosen layer. And the empty state.

import { curves, histogram } from "./charts.js";
import { element, floats, format } from "./util.js";

const note = (text, className = "note") => element("p", { className }, text);
const section = (id, title, ...content) => element("section", { id }, element("h2", {}, title), ...content);

function card(entry, title, show) {
  const heading = element("div", {}, element("b", {}, entry.kind.replaceAll("_", " ")), " ", element("code", {}, title));
  return element("button", { className: "card", onclick: () => show(entry) }, heading, entry.message);
}

export function findingsPanel({ findings, incidents, loading, sampled, not_checked, damage }, show) {
  const cards = findings.map((finding) => card(finding, finding.layers[0] ?? "", show));
  const none = loading ? note("Reading the run…") : sampled ? note("✓ Nothing looks wrong with these gradients.", "good") : note("No step has been sampled yet.");
  const reasons = Map.groupBy(Object.entries(sampled ? not_checked : {}), ([, reason]) => reason);
  const gaps = [...reasons].map(([reason, kinds]) => note(`Not checked: ${kinds.map(([kind]) => kind).join(", ")}, because ${reason}.`));
  const recorded = incidents.map((each) => card({ ...each, steps: [each.step], episode: true }, `step ${each.step}${each.earlier ? ", from an earlier attempt" : ""}`, show));
  return [
    section("findings", "Findings", ...(cards.length ? cards : [none]), ...damage.map((sentence) => note(sentence)), ...gaps),
    ...(recorded.length ? [section("incidents", "Incidents", ...recorded.slice(-20))] : []),
  ];
}

export function replicasPanel({ replicas, firsts }, width) {
  const named = Object.fromEntries(Object.entries(replicas).map(([name, values]) => [name, floats(values)]));
  if (!Object.keys(named).length || !firsts.length) return [];
  return [section("replicas", "Replicas", curves("norm before all-reduce", named, firsts, width))];
}

export function layerPanel(name, layer, width) {
  if (!layer?.steps.length) return section("layer", "Layer", note("Click the map to see a layer's curves and histogram."));
  const { norm, abs_mean, abs_max, ...others } = Object.fromEntries(Object.entries(layer.curves).map(([s, v]) => [s, floats(v)]));
  const figures = norm ? [curves("", abs_max ? { norm, abs_max, abs_mean } : { norm }, layer.steps, width)] : [];
  const { hist, log2 } = layer.histograms;
  if (hist) figures.push(histogram(`values at step ${hist.step}`, hist.buckets, width, (edge) => format(edge, 2)));
  if (log2) figures.push(histogram(`magnitudes at step ${log2.step}`, log2.buckets, width, (edge) => format(2 ** edge, 1)));
  for (const [statistic, values] of Object.entries(others)) {
    if (values.some((value) => value > 0)) figures.push(curves(statistic, { statistic: values }, layer.steps, width));
  }
  return section("layer", "Layer", element("code", { className: "name" }, name), ...figures);
}

export function emptyState(logdir) {
  return element(
    "div",
    { id: "empty" },
    element("h1", {}, "No gradient statistics yet"),
    element("p", {}, "There are none in ", element("code", {}, logdir || "this TensorBoard"), ". Add the monitor to your Trainer:"),
    element("pre", {}, 'import gradlight as gl\n\ntrainer = Trainer(callbacks=[gl.GradientMonitor()])'),
    element("p", {}, "This page fills in by itself once the first step is written."),
  );
}
