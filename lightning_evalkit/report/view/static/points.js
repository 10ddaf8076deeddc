// What the counts of a curve give: operating points, and the lines through them.

import { numeric, probability } from "./format.js";

// A difference of weighted counts, without the dust that rounding leaves.
export const rest = (total, part) => (total - part > total * 1e-9 ? total - part : 0);

// Thresholds are ordered by their logits, which differ also where probabilities no longer do.
const FARTHEST = 1e9;
const finite = (logit) => Math.min(Math.max(logit, -FARTHEST), FARTHEST);

// A threshold that is shown as a logit if it has one: {threshold, logit, level, text}.
export function thresholdOf(threshold, storedLogit) {
  const logit = numeric(storedLogit);
  if (Number.isNaN(logit)) {
    return {
      threshold,
      logit,
      level: finite(Math.log(threshold) - Math.log1p(-threshold)),
      text: probability(threshold),
    };
  }
  return { threshold, logit, level: finite(logit), text: `logit ${String(logit).replace("Infinity", "∞")}` };
}

function rates({ positives, negatives }, tp, fp) {
  const [fn, tn] = [rest(positives, tp), rest(negatives, fp)];
  const f1 = (2 * tp) / (2 * tp + fp + fn);
  const [recall, fpr, specificity] = [tp / positives, fp / negatives, tn / negatives];
  return { tp, fp, fn, tn, f1, precision: tp / (tp + fp), recall, fpr, specificity };
}

export const pointOf = (curve, { threshold, logit, tp, fp }) => ({
  ...thresholdOf(threshold, logit),
  ...rates(curve, tp, fp),
});

// From the highest threshold to the lowest.
export function points(curve) {
  curve.points ??= curve.thresholds.map((threshold, i) =>
    pointOf(curve, { threshold, logit: curve.logits?.[i], tp: curve.tp[i], fp: curve.fp[i] }),
  );
  return curve.points;
}

// The counts of the scores above a threshold, without those that are exactly at it.
export const above = (curve, i) =>
  rates(curve, rest(curve.tp[i], curve.tp_tied[i]), rest(curve.fp[i], curve.fp_tied[i]));

// Tied scores enter together, so each threshold has a corner before them and one after.
export function corners(curve) {
  const inner = curve.tp.flatMap((tp, i) => [above(curve, i), rates(curve, tp, curve.fp[i])]);
  return [rates(curve, 0, 0), ...inner, rates(curve, curve.positives, curve.negatives)];
}
