// The threshold slider, and the counts and rates at its position.

import { h } from "./dom.js";
import { amount, probability, score } from "./format.js";
import { points } from "./points.js";
import { runName } from "./widgets.js";

const KEYS = { ArrowRight: 1, ArrowUp: 1, ArrowLeft: -1, ArrowDown: -1 };
const COUNTS = [["tp", "True positives"], ["fp", "False positives"], ["fn", "False negatives"], ["tn", "True negatives"]];
const RATES = [["precision", "Precision"], ["recall", "Recall"], ["f1", "F1"]];

// `shown` holds for each run its `curve` and its `point` on that curve.
export function slider(shown, { state, set }) {
  const [{ curve, point }] = shown;
  const value = shown.length > 1 ? (state.threshold ?? point.threshold) : point.threshold;

  // Arrow keys visit every kept threshold, also those that crowd near 0 and 1.
  function onkeydown(event) {
    const direction = KEYS[event.key];
    if (!direction) return;
    event.preventDefault();
    const ahead = shown.flatMap((run) => run.curve.thresholds).filter((other) => (other - value) * direction > 0);
    if (ahead.length) set({ threshold: direction > 0 ? Math.min(...ahead) : Math.max(...ahead) });
  }

  const oninput = (event) => set({ threshold: Math.round(event.target.value * 100) / 100 });
  const peak = points(curve).reduce((a, b) => (b.f1 > (a.f1 || 0) ? b : a));
  const jump = (text, threshold, title) => h("button", { title, onclick: () => set({ threshold }) }, text);
  const text = probability(value);
  return h("div.threshold", {},
    h("label", { for: "threshold" }, "Threshold"),
    h("input", { id: "threshold", type: "range", max: 1, step: "any", value, "aria-valuetext": text, oninput, onkeydown }),
    h("output", {}, text),
    h("div.segments", {},
      shown.length === 1 && jump("Best F1", peak.threshold, "The best of the kept thresholds, on these same samples"),
      shown.length === 1 && curve.tuned !== null && jump("Tuned", curve.tuned, "The threshold tuned on validation"),
      jump("Reset", null, "The report's own threshold, or 0.5"),
    ),
  );
}

export function readout(shown, several) {
  const head = [["threshold", "Threshold"], ...COUNTS, ...RATES].slice(several ? 0 : 1);
  const text = (name, value) =>
    name === "threshold" ? probability(value) : RATES.some(([rate]) => rate === name) ? score(value) : amount(value);
  const row = (run) =>
    h("tr", { "data-run": run.run },
      several && h("th", { scope: "row" }, runName(run)),
      head.map(([name]) => h("td", { "data-name": name }, text(name, run.point[name]))),
    );
  return h("div.scroll", {}, h(several ? "table.readout" : "table.readout.single", { "aria-label": "At this threshold" },
    h("thead", {}, h("tr", {}, several && h("th", {}, "Run"), head.map(([, title]) => h("th", {}, title)))),
    h("tbody", {}, shown.map(row)),
  ));
}
