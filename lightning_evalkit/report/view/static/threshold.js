// The controls of the threshold, and the counts and rates at it.

import { h } from "./dom.js";
import { amount, score } from "./format.js";
import { points } from "./points.js";
import { BEST_F1, TUNED } from "./stops.js";
import { hint, runName } from "./widgets.js";

const KEYS = { ArrowRight: 1, ArrowUp: 1, ArrowLeft: -1, ArrowDown: -1 };
const STOPS_PAST_THE_GRID = 40;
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

function evenlySpaced(stops, most) {
  if (stops.length <= most) return stops;
  return Array.from({ length: most }, (_, index) => stops[Math.round((index * (stops.length - 1)) / (most - 1))]);
}

// A drag visits the multiples of 0.01, and the scores beyond them, which are all that matter for a confident model.
// Curves without a grid belong to many classes, whose probabilities are all small.
function dragStops(stops, hasGrid) {
  if (!hasGrid) return stops;
  const past = (isPast) => evenlySpaced(stops.filter(isPast), STOPS_PAST_THE_GRID);
  const grid = stops.filter(({ text }) => /^0\.\d\d$/.test(text) && text !== "0.00");
  return [...past((stop) => stop.threshold < 0.01), ...grid, ...past((stop) => stop.threshold > 0.99)];
}

// `shown` holds for each run its `curve`, its `point` on that curve, and a `remark` if that is not what was asked.
export function slider(shown, { state, set }) {
  const wish = state.threshold ?? "";
  const distinct = new Map(shown.flatMap(({ curve, point }) => [...points(curve), point]).map((p) => [p.text, p]));
  const stops = [...distinct.values()].sort((a, b) => a.level - b.level);
  const current = distinct.get(wish) ?? shown[0].point;
  const agree = distinct.has(wish) || shown.every(({ point }) => point.text === current.text);
  const text = agree ? current.text : "each run's own";

  // Arrow keys visit every saved threshold.
  function onkeydown(event) {
    const direction = KEYS[event.key];
    if (!direction) return;
    event.preventDefault();
    const position = stops.findIndex((stop) => stop.text === current.text);
    set({ threshold: (stops[position + direction] ?? current).text });
  }

  const onTrack = dragStops(
    stops,
    shown.every(({ curve }) => curve.grid),
  );
  const track = {
    max: onTrack.length - 1,
    value: Math.max(
      onTrack.findLastIndex((stop) => stop.level <= current.level),
      0,
    ),
    oninput: (event) => set({ threshold: onTrack[event.target.value].text }),
  };
  const jump = (label, threshold, title) =>
    h("button", { title, "aria-pressed": threshold === wish, onclick: () => set({ threshold }) }, label);
  const remarks = shown
    .filter((run) => run.remark)
    .map((run) => (shown.length > 1 ? `${run.label}: ` : "") + run.remark);
  return [
    h(
      "div.threshold",
      {},
      h("label", { for: "threshold" }, "Threshold"),
      h("input", { id: "threshold", type: "range", ...track, "aria-valuetext": text, onkeydown }),
      h("output", {}, text),
      h("input", {
        type: "text",
        "aria-label": "Type a number or a goal",
        placeholder: "0.995 or precision 0.9",
        value: [text, BEST_F1, TUNED].includes(wish) ? "" : wish,
        onchange: (event) => set({ threshold: event.target.value.trim() || null }),
      }),
      h(
        "div.segments",
        {},
        jump("Best F1", BEST_F1, "The best of the saved thresholds, on these same samples"),
        shown.some(({ curve }) => curve.tunedThreshold !== null) && jump("Tuned", TUNED, "What tune_threshold found"),
        jump("Reset", null, "The report's own threshold, or 0.5"),
      ),
    ),
    h(
      "div.remarks",
      { role: "status" },
      remarks.map((remark) => hint(remark)),
    ),
  ];
}

export function readout(shown, several) {
  const columns = [
    ...(several ? [["text", "Threshold", String]] : []),
    ...COUNTS.map((column) => [...column, amount]),
    ...RATES.map((column) => [...column, score]),
  ];
  const row = (run) =>
    h(
      "tr",
      { "data-run": run.run },
      several && h("th", { scope: "row" }, runName(run)),
      columns.map(([name, title, format]) =>
        h("td", { "data-name": name, "data-title": title }, format(run.point[name])),
      ),
    );
  const head = h(
    "tr",
    {},
    several && h("th", {}, "Run"),
    columns.map(([, title]) => h("th", {}, title)),
  );
  const kind = several ? "table.readout" : "table.readout.single";
  return h(kind, { "aria-label": "At this threshold" }, h("thead", {}, head), h("tbody", {}, shown.map(row)));
}
