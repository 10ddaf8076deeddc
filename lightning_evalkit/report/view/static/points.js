// What the counts of a curve give: operating points, and the lines through them.

// A difference of weighted counts, without the dust that rounding leaves.
export const rest = (total, part) => (total - part > total * 1e-9 ? total - part : 0);

export function pointAt(curve, index) {
  const [tp, fp] = [curve.tp[index], curve.fp[index]];
  return { threshold: curve.thresholds[index], ...rates(curve, tp, fp) };
}

function rates({ positives, negatives }, tp, fp) {
  const [fn, tn] = [rest(positives, tp), rest(negatives, fp)];
  const f1 = (2 * tp) / (2 * tp + fp + fn);
  return { tp, fp, fn, tn, f1, precision: tp / (tp + fp), recall: tp / positives, fpr: fp / negatives };
}

// The kept threshold nearest to `wanted`. Of equal ones the last, which counts all scores at or above it.
export function snap(curve, wanted) {
  const distance = (index) => Math.abs(curve.thresholds[index] - wanted);
  return pointAt(
    curve,
    curve.thresholds.reduce((best, _, i) => (distance(i) <= distance(best) ? i : best), 0),
  );
}

export const points = (curve) => curve.thresholds.map((_, index) => pointAt(curve, index));

// Tied scores enter together, so each threshold has a corner before them and one after.
export function corners(curve) {
  const inner = curve.tp.flatMap((tp, i) => [
    rates(curve, rest(tp, curve.tp_tied[i]), rest(curve.fp[i], curve.fp_tied[i])),
    rates(curve, tp, curve.fp[i]),
  ]);
  return [rates(curve, 0, 0), ...inner, rates(curve, curve.positives, curve.negatives)];
}
