// Fetches all that the page shows for the user's choices. Answers whose questions have not changed are reused.

import { ask } from "./server.js";
import { floats } from "./util.js";

const decoded = new WeakMap();

function decodeMap(answer, runs) {
  if (!decoded.has(answer)) {
    const strips = Object.entries(answer.strips).map(([name, values]) => [name, floats(values, runs)]);
    const losses = answer.losses.map(({ steps, values }) => ({ steps, values: floats(values)[0] }));
    const ratios = answer.ratios && { values: floats(answer.ratios.values)[0], steps: floats(answer.ratios.steps, 3) };
    decoded.set(answer, { ...answer, values: floats(answer.values, runs), strips, losses, ratios });
  }
  return decoded.get(answer);
}

// A new `poll` has the server look for new steps. `known` lists its runs. The result holds as much as there is to show.
export async function load(state, known, poll, columns) {
  const runs = [...new Set([state.run, state.versus])].filter((run) => run !== null);
  const loaded = { state, runs, absent: runs.find((run) => !known.includes(run)) };
  if (!runs.length || loaded.absent) return loaded;

  const overviews = await Promise.all(runs.map((run, slot) => ask("overview", { run, poll }, `overview ${slot}`)));
  const revision = overviews.map((each) => each.revision).join();
  Object.assign(loaded, { revision, overview: overviews[0], loading: overviews.some((each) => each.loading) });
  if (runs.length > 1 && !loaded.loading) loaded.difference = await ask("difference", { run: runs[0], versus: runs[1], poll });
  if (!Object.keys(loaded.overview.views).length) return loaded;

  const { view, statistic, filter, from, to, peak, layer: name } = state;
  const colour = state.colour === "ratio" ? "ratio" : null;
  const query = { run: runs[0], versus: runs[1], revision, view, statistic, filter };
  const map = (loaded.map = decodeMap(await ask("heat_map", { ...query, from, to, columns, colour }), runs.length));
  if (!map.names.length || !map.steps) return loaded;

  const steps = state.step?.split("-").map(Number) ?? [map.lasts.at(-1)];
  const flow = await ask("flow", { ...query, name, peak, from: steps[0], to: steps.at(-1) });
  Object.assign(loaded, { flow: { ...flow, values: floats(flow.values, runs.length) }, step: flow.step ?? steps[0] });
  if (flow.layer !== null) loaded.layer = await ask("layer", { ...query, name, from, to, step: loaded.step, columns: 150 });
  return loaded;
}
