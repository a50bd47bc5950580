// What a click on the map shows: the layer's values, curves and histograms. And the replicas' norms.

import { curves, histogram, ink, key, sparkline } from "./charts.js";
import { count, element, floats, format, note, section } from "./util.js";

const HISTOGRAMS = { hist: ["values", (edge) => format(edge, 2)], log2: ["magnitudes", (edge) => format(2 ** edge, 1)] };

function statisticsTable({ statistics, firsts, lasts }, { runs, statistic, step, until, width, choose }) {
  const cell = (...content) => element("td", {}, ...content);
  const rows = Object.entries(statistics).map(([name, own]) => {
    const button = element(
      "button",
      { id: `statistic-${name}`, className: "link", onclick: () => choose({ statistic: name }) },
      name,
    );
    const values = floats(own.values, runs.length).map(([value], run) => cell(own.measured[run] ? format(value) : "not measured"));
    const line = sparkline(floats(own.curves, runs.length), { firsts, lasts, step }, Math.max(width - 110 - 85 * runs.length, 30));
    return element("tr", { className: name === statistic ? "chosen" : "" }, element("th", {}, button), cell(line), ...values);
  });
  const keys = runs.length > 1 ? runs.map((_, run) => cell(key("", run))) : [];
  const sampled = Object.values(statistics).some(({ measured }) => measured.includes(true));
  const when = until > step ? `peak of steps ${step}–${until}` : sampled ? `at step ${step}` : `step ${step} was not sampled`;
  const title = element("td", { colSpan: keys.length ? 2 : 3 }, when);
  return element("table", { id: "values" }, element("tr", { className: "note" }, title, ...keys), ...rows);
}

// `shown` has the `runs`, the `statistic`, the `step` or the steps from it `until` another, the layer that was `asked` for,
// the panel's `width`, and `choose`.
export function layerPanel(layer, shown) {
  const { runs, statistic, step, asked, width, choose } = shown;
  if (!layer?.name)
    return section(
      "layer",
      "Layer",
      note(asked ? `No row of this map belongs to ${asked}.` : "Click the map to see a layer's values, curves and histograms."),
    );
  const { name, members, firsts, lasts, statistics, histograms } = layer;
  const enter = () => choose({ view: "params", filter: members.includes(name) ? `^${name}` : `^${name}.` });
  const figures = Object.entries(HISTOGRAMS).flatMap(([kind, [title, edge]]) =>
    histograms.map(({ [kind]: own }, run) => {
      const whose = runs.length > 1 ? `, in ${runs[run]}` : "";
      return own ? histogram(`${title} at step ${own.step}${own.step === step ? "" : ", the nearest"}${whose}`, own.buckets, width, edge, ink(run)) : null;
    }),
  );
  return section(
    "layer",
    "Layer",
    element("code", { className: "name" }, name),
    members.length > 0 &&
      element("button", { id: "members", className: "link", onclick: enter }, `Show its ${count(members.length, "parameter")}`),
    statistic in statistics && curves(statistic, runs, floats(statistics[statistic].curves, runs.length), { firsts, lasts, step }, width),
    statisticsTable(layer, shown),
    ...figures,
  );
}

export function replicasPanel({ replicas, firsts, lasts }, width) {
  const series = Object.values(replicas).flatMap((values) => floats(values));
  if (!series.length) return null;
  return section(
    "replicas",
    "Replicas",
    curves("norm before all-reduce", Object.keys(replicas), series, { firsts, lasts }, width),
  );
}
