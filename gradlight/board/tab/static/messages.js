// What stands in place of the map when there is nothing to draw.

import { element } from "./util.js";

const code = (text) => element("code", {}, text);
const paragraph = (...content) => element("p", {}, ...content);
const HOW =
  "import gradlight as gl\n\n# In Lightning:\nTrainer(callbacks=[gl.GradientMonitor()])\n\n# In any other loop:\nwith gl.watch(model, optimizer, logdir):\n    ...";

export const noRuns = (logdir) =>
  element(
    "div",
    { id: "empty" },
    element("h1", {}, "No gradient statistics yet"),
    paragraph("There are none in ", code(logdir || "this TensorBoard"), ". Add the monitor to your training:"),
    element("pre", {}, HOW),
    paragraph("This page fills in by itself once the first step is written."),
  );

export function noMap({ absent, overview, map, state }, logdir, failed) {
  if (absent) return paragraph("There is no run ", code(absent), " in ", code(logdir), ". Choose another one above.");
  if (!overview || overview.loading) return paragraph(failed ? "This view could not be loaded." : "Reading the run…");
  if (!map) {
    return paragraph(
      "This run has no gradient statistics. The guard alone records only incidents. With ",
      code("gl.GradientMonitor()"),
      ", the map appears after the first step.",
    );
  }
  if (!map.names.length) return paragraph("No row matches the filter ", code(state.filter), ".");
  return paragraph("Nothing was sampled in these steps. “All steps” shows the whole run.");
}
