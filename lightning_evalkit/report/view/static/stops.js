// From what the user asked for, such as "0.995", "logit 12" or "precision 0.9", to a point whose counts are known.

import { above, pointOf, points, thresholdOf } from "./points.js";

export const [BEST_F1, TUNED] = ["best f1", "tuned"];
const OTHER_NAMES = { sensitivity: "recall", tpr: "recall", ppv: "precision", tnr: "specificity" };
const GOAL = /^(precision|recall|specificity|fpr|sensitivity|tpr|ppv|tnr) ?(>=?|≥|<=?|≤|=)? ?(.+)$/;
const ADVICE = "Type a probability such as 0.995, a logit such as logit 12, or a goal such as precision 0.9.";
// More than `shown_thresholds.py` lowers a score by, with its rounding. Both are relative.
const [FLOAT32_ERROR, LOGIT_ERROR] = [5e-7, 1e-5];

function number(text) {
  const digits = text.replace(",", ".").replace("∞", "Infinity").replace(/ ?%$/, "");
  return digits ? Number(digits) / (text.endsWith("%") ? 100 : 1) : NaN;
}

const isShare = (value) => value >= 0 && value <= 1;

// Gives {name}, {rate, bound} or {threshold}, or null if the text is none of them.
function parse(typed) {
  const text = typed.trim().toLowerCase().replace(/\s+/g, " ");
  if ([BEST_F1, TUNED].includes(text)) return { name: text };
  if (text === "f1") return { name: BEST_F1 };
  const [, name, sign = "=", bound] = GOAL.exec(text) ?? [];
  if (name) {
    const isWrongWay = (name === "fpr" ? /[>≥]/ : /[<≤]/).test(sign);
    return isShare(number(bound)) && !isWrongWay ? { rate: OTHER_NAMES[name] ?? name, bound: number(bound) } : null;
  }
  if (!text.startsWith("logit")) return isShare(number(text)) ? { threshold: thresholdOf(number(text)) } : null;
  const logit = number(text.slice("logit".length).trim());
  return Number.isNaN(logit) ? null : { threshold: thresholdOf(1 / (1 + Math.exp(-logit)), logit) };
}

export const isGoal = (typed) => Boolean(typed) && parse(typed) !== null && !parse(typed).threshold;

// Of equal ones the last, which counts all scores at or above it.
function nearest(curve, { level }) {
  const distance = (point) => Math.abs(point.level - level);
  return points(curve).reduce((a, b) => (distance(b) <= distance(a) ? b : a));
}

// A saved threshold lies a little below its score, so one that is this near to it may still let the score through.
function isNear(point, wanted) {
  const areLogits = !Number.isNaN(point.logit + wanted.logit);
  const isNearInFloat32 = !areLogits && Math.abs(wanted.threshold - point.threshold) < FLOAT32_ERROR * point.threshold;
  return isNearInFloat32 || Math.abs(wanted.level - point.level) < LOGIT_ERROR * Math.max(Math.abs(point.level), 1);
}

// Between two saved thresholds with no score between them, any other has the same counts.
function inGap(curve, wanted) {
  const all = points(curve);
  const lower = all.findIndex((point) => point.level < wanted.level);
  // Without a grid, the scores can be the bins of a histogram, which hide where their samples are.
  if (lower < 1 || !curve.grid || isNear(all[lower], wanted)) return null;
  const isEmpty = ["tp", "fp"].every((name) => above(curve, lower)[name] === all[lower - 1][name]);
  return isEmpty ? { ...all[lower - 1], ...wanted } : null;
}

function at(curve, wanted) {
  const point = nearest(curve, wanted);
  if (point.text === wanted.text) return { point };
  const between = inGap(curve, wanted);
  if (between) return { point: between };
  return { point, remark: `No counts are saved at ${wanted.text}. This is the nearest threshold that has them.` };
}

// Of equally good ones, the highest threshold.
const highest = (candidates, rating) => candidates.reduce((a, b) => ((rating(b) || 0) > (rating(a) || 0) ? b : a));

// As `tune_threshold` chooses: the best precision at a wanted recall, and otherwise the best recall.
function meeting(candidates, { rate, bound }) {
  const miss = (point) => Math.max(rate === "fpr" ? point.fpr - bound : bound - point[rate], 0);
  const least = Math.min(...candidates.map(miss).filter((number) => !Number.isNaN(number)));
  const closest = candidates.filter((point) => miss(point) === least);
  if (!closest.length) return { point: candidates[0], remark: `The ${rate} is not defined for this class.` };
  const point = highest(closest, (one) => (rate === "recall" ? one.precision : one.recall));
  return { point, remark: least > 0 && `No saved threshold reaches ${rate} ${bound}. This is the closest.` };
}

// Gives {point, remark}. Without a wish, it is the report's own threshold.
export function stopFor(curve, typed) {
  const own = { point: nearest(curve, thresholdOf(curve.applied ?? 0.5)) };
  const wish = typed ? parse(typed) : undefined;
  if (!wish) return { ...own, remark: wish === null && `"${typed}" is no threshold. ${ADVICE}` };
  if (wish.threshold) return at(curve, wish.threshold);
  const tuned = curve.tuned && pointOf(curve, curve.tuned);
  const candidates = tuned ? [tuned, ...points(curve)] : points(curve);
  if (wish.rate) return meeting(candidates, wish);
  if (wish.name === BEST_F1) return { point: highest(candidates, (point) => point.f1) };
  if (tuned) return { point: tuned };
  // Older records have the tuned threshold without its counts.
  if (curve.tunedThreshold !== null) return at(curve, thresholdOf(curve.tunedThreshold));
  return { ...own, remark: "No threshold was tuned in this evaluation." };
}
