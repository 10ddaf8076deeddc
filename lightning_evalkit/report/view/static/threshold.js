// The threshold slider, and the counts and rates at its position.

import { h } from "./dom.js";
import { amount, probability, score } from "./format.js";
import { points } from "./points.js";
import { runName } from "./widgets.js";

const KEYS = { ArrowRight: 1, ArrowUp: 1, ArrowLeft: -1, ArrowDown: -1 };
const COUNTS = [
  ["tp", "True positives"],
  ["fp", "False positives"],
  ["fn", "False negatives"],
  ["tn", "True negatives"],
];
const RATES = [
  ["precision", "Precision"],
  ["recall", "Recall"],
  ["f1", "F1"],
];

// `shown` holds for each run its `curve` and its `point` on that curve.
export function slider(shown, { state, set }) {
  const [{ curve, point }] = shown;
  const value = shown.length > 1 ? (state.threshold ?? point.threshold) : point.threshold;
  const stops = [...new Set([value, ...shown.flatMap((run) => run.curve.thresholds)])].sort((a, b) => a - b);

  // Arrow keys visit every kept threshold, also those that crowd near 0 and 1.
  function onkeydown(event) {
    const direction = KEYS[event.key];
    if (!direction) return;
    event.preventDefault();
    set({ threshold: stops[stops.indexOf(value) + direction] ?? value });
  }

  // Curves without a grid belong to many classes, whose probabilities are all small: space their stops evenly.
  const track = shown.every((run) => run.curve.grid)
    ? {
        max: 1,
        step: "any",
        value,
        oninput: (event) => set({ threshold: Math.round(event.target.value * 100) / 100 }),
      }
    : {
        max: stops.length - 1,
        value: stops.indexOf(value),
        oninput: (event) => set({ threshold: stops[event.target.value] }),
      };
  const peak = points(curve).reduce((a, b) => (b.f1 > (a.f1 || 0) ? b : a));
  const jump = (text, threshold, title) => h("button", { title, onclick: () => set({ threshold }) }, text);
  const text = probability(value);
  return h(
    "div.threshold",
    {},
    h("label", { for: "threshold" }, "Threshold"),
    h("input", { id: "threshold", type: "range", ...track, "aria-valuetext": text, onkeydown }),
    h("output", {}, text),
    h(
      "div.segments",
      {},
      shown.length === 1 &&
        jump("Best F1", peak.threshold, "The best of the kept thresholds, on these same samples"),
      shown.length === 1 &&
        curve.tuned !== null &&
        jump("Tuned", curve.tuned, "The kept threshold nearest to the tuned one"),
      jump("Reset", null, "The report's own threshold, or 0.5"),
    ),
  );
}

export function readout(shown, several) {
  const head = [["threshold", "Threshold"], ...COUNTS, ...RATES].slice(several ? 0 : 1);
  const text = (name, value) =>
    name === "threshold"
      ? probability(value)
      : RATES.some(([rate]) => rate === name)
        ? score(value)
        : amount(value);
  const row = (run) =>
    h(
      "tr",
      { "data-run": run.run },
      several && h("th", { scope: "row" }, runName(run)),
      head.map(([name]) => h("td", { "data-name": name }, text(name, run.point[name]))),
    );
  return h(
    "div.scroll",
    {},
    h(
      several ? "table.readout" : "table.readout.single",
      { "aria-label": "At this threshold" },
      h(
        "thead",
        {},
        h(
          "tr",
          {},
          several && h("th", {}, "Run"),
          head.map(([, title]) => h("th", {}, title)),
        ),
      ),
      h("tbody", {}, shown.map(row)),
    ),
  );
}
