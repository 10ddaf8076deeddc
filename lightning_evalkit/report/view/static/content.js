// Reads the content of a record, as content.py writes it. Throws where a part is missing.
// The server migrates older records, so only the newest version arrives here.

import { merit, numeric } from "./format.js";

export function decode(stored) {
  const classes = stored.classes.map(String);
  const ofClass = (value, index) => (Array.isArray(value) ? (value[index] ?? value[0]) : value);
  // The curves are without a temperature that was only just fitted.
  const tuned = stored.calibration?.uncalibrated_threshold ?? stored.tuned_threshold;
  const curves = stored.curves.map((curve) => ({
    ...curve,
    name: classes[curve.class],
    size: curve.thresholds.length,
    applied: ofClass(stored.threshold, curve.class),
    tunedThreshold: ofClass(tuned, curve.class),
  }));
  return {
    ...stored,
    classes,
    thresholdOf: (index) => ofClass(stored.threshold, index),
    noun: stored.task === "multilabel" ? ["label", "labels"] : ["class", "classes"],
    results: new Map(stored.results.map((r) => [r.name, { ...r, per_class: r.per_class?.map(numeric) }])),
    curves: new Map(curves.filter((curve) => curve.size).map((curve) => [curve.name, curve])),
    decisions: new Map(stored.decision_curves.map((curve) => [classes[curve.class], curve])),
    confusion: stored.confusion && confusion(stored.confusion, classes.length),
  };
}

function confusion(stored, size) {
  let place = 0;
  const cells = new Map(stored.gaps.map((gap, index) => [(place += gap), stored.counts[index]]));
  const all = [...cells].map(([at, count]) => ({ row: Math.floor(at / size), column: at % size, count }));
  return {
    ...stored,
    size,
    all,
    errors: all.filter((cell) => cell.row !== cell.column).sort((a, b) => b.count - a.count),
    count: (row, column) => cells.get(row * size + column) ?? 0,
  };
}

// The class to show first: the weakest that has a curve.
export function weakestClass({ classes, results, curves, support }) {
  const f1 = results.get("f1");
  const result = f1?.per_class ? f1 : [...results.values()].find((r) => r.per_class);
  const strength = (index) => (result ? merit(result, result.per_class[index]) : 0);
  const candidates = curves.size ? [...curves.values()].map((curve) => curve.class) : [...classes.keys()];
  const rated = candidates.filter((index) => support[index] > 0 && !Number.isNaN(strength(index)));
  return classes[rated.reduce((a, b) => (strength(b) < strength(a) ? b : a), rated[0] ?? candidates[0])];
}

// The class on show: the user's choice if a run has it. A binary task has only its positive class to show.
export function shownClass({ state, panels }) {
  const chosen = state.className;
  const offers = ({ task, classes }) => (task === "binary" ? classes[1] === chosen : classes.includes(chosen));
  if (panels.some((panel) => offers(panel.content))) return chosen;
  const { content } = panels.find((panel) => panel.content.curves.size) ?? panels[0];
  return content.task === "binary" ? content.classes[1] : weakestClass(content);
}
