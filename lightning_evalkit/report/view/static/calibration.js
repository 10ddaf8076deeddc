// The card of the temperature: the reliability and the losses before and after it.

import { h } from "./dom.js";
import { numeric, score } from "./format.js";
import { reliabilityPlot } from "./plots.js";
import { numberColumn, table, textColumn } from "./table.js";
import { card, columns, hint } from "./widgets.js";

const SIDES = ["before", "after"];

export function calibration(view) {
  const panels = view.panels.filter(({ content }) => content.calibration);
  if (!panels.length) return null;
  const plot = (side) => {
    const shown = panels.map((panel) => ({ ...panel, bins: panel.content.calibration[side].reliability }));
    return reliabilityPlot(shown, null, { title: `Reliability ${side}` });
  };
  const plots = h("div.plots", {}, SIDES.map(plot));
  return card(
    "Temperature",
    null,
    plots,
    columns(view.panels, (panel) => losses(view, panel.content)),
  );
}

function losses(view, { calibration }) {
  if (!calibration) return null;
  const loss = (name) => numberColumn(name, (side) => numeric(calibration[side][name]), score);
  const heads = [
    textColumn("calibration", (side) => side),
    numberColumn("temperature", (side) => (side === "after" ? calibration.temperature : 1), score),
    loss("log_loss"),
    loss("calibration_error"),
  ];
  const remark = calibration.applied
    ? "All results are after the temperature."
    : "The temperature was fitted on these samples. The other results are without it.";
  return [table(view, "temperature", heads, SIDES), hint(remark)];
}
