// The card of the decision curve: the model's net benefit beside that of treating all and of treating none.

import { chart } from "./chart.js";
import { shownClass } from "./content.js";
import { h } from "./dom.js";
import { probability, score } from "./format.js";
import { figure } from "./plots.js";
import { card, hint, swatch } from "./widgets.js";

const TREAT_ALL = "--run: var(--soft); --dash: 5 3";
const TREAT_NONE = "--run: var(--ink); --dash: 1 3";

export function decisions(view) {
  const name = shownClass(view);
  const shown = view.panels
    .map((panel) => ({ ...panel, curve: panel.content.decisions.get(name) }))
    .filter(({ curve }) => curve);
  if (!shown.length) return null;

  const path = (curve, strategy) => curve.thresholds.map((threshold, i) => [threshold, curve[strategy][i]]);
  const model = ({ curve, run, label, style }) => ({
    name: label || "model",
    path: path(curve, "model"),
    style,
    targets: () =>
      path(curve, "model").map((at, i) => ({
        at,
        title: run || name,
        rows: [
          ["Threshold", probability(at[0])],
          ["Model", score(at[1])],
          ["Treat all", score(curve.treat_all[i])],
        ],
      })),
  });
  const reference = (name, points, style) => ({ name, path: points, style, kind: "thin", targets: () => [] });
  const lines = [
    reference(
      "treat none",
      [0, 1].map((threshold) => [threshold, 0]),
      TREAT_NONE,
    ),
    ...shown.map(({ curve }, index) => reference(!index && "treat all", path(curve, "treat_all"), TREAT_ALL)),
    ...shown.map(model),
  ];
  // Far below 0 there is nothing to choose: treating none is better.
  const highest = Math.max(...shown.flatMap(({ curve }) => [...curve.model, ...curve.treat_all]), 0.001);
  const x = { title: "Threshold probability", range: [0, 1] };
  const y = { title: "Net benefit", range: [-0.2 * highest, 1.1 * highest] };
  const key = (style, text) => h("span.area", {}, swatch(style), text);
  const legend = [
    shown.length === 1 && key(shown[0].style, "model"),
    key(TREAT_ALL, "treat all"),
    key(TREAT_NONE, "treat none"),
  ];
  const rowsOf = ({ run, curve }) => curve.thresholds.map((at, i) => [run, at, curve.model[i], curve.treat_all[i], 0]);
  const saved = {
    title: `Decision curve of ${name}`,
    csv: () => [["run", "threshold", "model", "treat all", "treat none"], ...shown.flatMap(rowsOf)],
  };
  const body = chart({ label: "Decision curve", x, y, lines });
  return card(
    "Decision curve",
    null,
    h("div.plots", {}, figure(`${shown[0].content.noun[0]} ${name}`, legend, body, saved)),
    hint("The model is of use at the thresholds where its line is above both others."),
  );
}
