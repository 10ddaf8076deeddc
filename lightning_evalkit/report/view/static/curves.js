// The card of curves: one class at a time, the runs on top of each other.

import { chooseClass } from "./choices.js";
import { shownClass } from "./content.js";
import { h } from "./dom.js";
import { amount, probability } from "./format.js";
import { PR, ROC, curvePlot, reliabilityPlot } from "./plots.js";
import { stopFor } from "./stops.js";
import { readout, slider } from "./threshold.js";
import { card, checkbox, dropdown, hint, named, segments } from "./widgets.js";

export function curves(view) {
  const { panels, state, set } = view;
  const names = [...new Set(panels.flatMap(({ content }) => [...content.curves.keys()]))];
  const name = shownClass(view);
  const shown = panels
    .map((panel) => ({ ...panel, curve: panel.content.curves.get(name) }))
    .filter(({ curve }) => curve)
    .map((run) => ({ ...run, ...stopFor(run.curve, state.threshold) }));
  const calibration = reliability(shown, view);
  if (!names.length) {
    const labelsOnly = panels.every(({ content }) => content.scores === "labels");
    const fix = labelsOnly ? "the model gave labels. Pass logits or probabilities" : "add auroc to the metrics";
    return card(
      "Curves",
      null,
      calibration && h("div.plots", {}, calibration),
      hint(`No ROC or precision-recall curves: ${fix}.`),
    );
  }
  const options = named(names.includes(name) ? names : [name, ...names]);
  const tools = [
    options.length === 1
      ? hint(`Positive class: ${name}`)
      : h(
          "label.pick",
          {},
          `Show ${panels[0].content.noun[0]}`,
          dropdown("Class", options, name, (className) => chooseClass(set, className)),
        ),
    checkbox("Zoom to the corner", Boolean(state.zoom), (zoom) => set({ zoom })),
  ];
  return card(
    "Curves",
    tools,
    shown.length > 0 && [
      h("div.plots", {}, curvePlot(ROC, shown, view), curvePlot(PR, shown, view), calibration),
      slider(shown, view),
      readout(shown, panels.length > 1),
    ],
    hint(explanation(shown, panels, name).filter(Boolean).join(" ")),
  );
}

function reliability(shown, { panels, state, set }) {
  const withBins = (runs, bins) => runs.map((run) => ({ ...run, bins: bins(run) })).filter((run) => run.bins);
  const overall = withBins(panels, (run) => run.content.reliability);
  const own = withBins(shown, (run) => run.curve.reliability);
  if (panels.every(({ content }) => content.task === "binary")) {
    const either = withBins(panels, ({ run, content }) => content.reliability ?? own.find((o) => o.run === run)?.bins);
    return either.length > 0 && reliabilityPlot(either);
  }
  const [one, many] = panels[0].content.noun;
  const subject = own.length && !(state.overall && overall.length) ? own[0].curve.name : `all ${many}`;
  if (!own.length) return overall.length > 0 && reliabilityPlot(overall, subject, { subject });
  if (!overall.length) return reliabilityPlot(own, `${one} ${subject}`, { subject });
  const options = [
    [false, `This ${one}`],
    [true, "Overall"],
  ];
  const toggle = segments("Reliability of", options, Boolean(state.overall), (overall) => set({ overall }));
  return reliabilityPlot(state.overall ? overall : own, toggle, { subject });
}

function explanation(shown, panels, name) {
  const cut = panels.find(({ content }) => content.all_curves > content.curves.size)?.content;
  const asLogit = shown.map(({ point }) => point).find((point) => !Number.isNaN(point.logit));
  return [
    !shown.length && `No curve was kept for ${name}.`,
    shown.length > 0 && "Counts are exact: the slider stops at saved thresholds.",
    asLogit &&
      `The threshold is a logit, log(p / (1 - p)), because float32 is too coarse around p = ${probability(asLogit.threshold)}.`,
    shown.some(({ content }) => content.task === "multiclass") &&
      "Curves take one class against the rest, so they differ from the metrics and the matrix, which take the highest score.",
    cut &&
      `${amount(cut.curves.size)} of ${amount(cut.all_curves)} ${cut.noun[1]} have curves here: the weakest that have samples.`,
    shown.length > 0 &&
      shown.every(({ curve, content }) => !curve.reliability && !content.reliability) &&
      "For a reliability curve, add calibration_error to the metrics.",
  ];
}
