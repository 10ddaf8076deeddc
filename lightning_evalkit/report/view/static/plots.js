// The ROC, precision-recall and reliability charts.

import { chart } from "./chart.js";
import { h } from "./dom.js";
import { amount, probability, score } from "./format.js";
import { corners, points } from "./points.js";
import { swatch } from "./widgets.js";

const MOST_FAINT_LINES = 30;
const ZOOMS = [0.02, 0.05, 0.1, 0.2, 0.5];
const UNIT = [0, 1];
const DIAGONAL = [
  [0, 0],
  [1, 1],
];

// `ideal` is the x of the corner that a perfect model reaches.
export const ROC = {
  title: "ROC",
  area: ["auroc", "auc", "roc_auc"],
  ideal: 0,
  guide: () => DIAGONAL,
  x: ["fpr", "False-positive rate"],
  y: ["recall", "True-positive rate"],
};
export const PR = {
  title: "Precision-recall",
  area: ["average_precision", "ap", "auprc", "pr_auc"],
  ideal: 1,
  guide: ({ positives, negatives }) => UNIT.map((x) => [x, positives / (positives + negatives)]),
  x: ["recall", "Recall"],
  y: ["precision", "Precision"],
};

export const figure = (title, remark, body) =>
  h("figure", {}, h("figcaption", {}, h("b", {}, title), h("span.hint", {}, remark)), body);

export function curvePlot(kind, shown, { state, set, panels }) {
  const at = (point) => [point[kind.x[0]], point[kind.y[0]]];
  const line = (curve, run, extra) => ({
    path: corners(curve).map(at),
    targets: () =>
      points(curve).map((point) => ({
        at: at(point),
        title: panels.length > 1 ? run : curve.name,
        rows: [
          ["Threshold", probability(point.threshold)],
          ...[kind.y, kind.x].map(([name, title]) => [title, score(point[name])]),
          ["F1", score(point.f1)],
        ],
        pick: () => set({ className: curve.name, threshold: point.threshold }),
      })),
    ...extra,
  });
  const lines = shown.map(({ curve, run, style, point }) => line(curve, run, { style, marker: at(point) }));
  const { curves } = shown[0].content;
  const others = panels.length === 1 && curves.size <= MOST_FAINT_LINES ? [...curves.values()] : [];
  const faint = others
    .filter((curve) => curve !== shown[0].curve)
    .map((curve) => line(curve, "", { kind: "faint" }));

  const miss = ({ path }) =>
    Math.min(...path.map(([x, y]) => Math.max(Math.abs(x - kind.ideal), 1 - y)).filter(Number.isFinite));
  const reach = 3 * Math.max(...lines.map(miss));
  const size = (state.zoom && ZOOMS.find((zoom) => zoom >= reach)) || 1;
  const x = { title: kind.x[1], range: kind.ideal ? [1 - size, 1] : [0, size] };
  const y = { title: kind.y[1], range: [1 - size, 1] };
  const body = chart({
    label: `${kind.title} curve`,
    x,
    y,
    lines: [...faint, ...lines],
    guide: kind.guide(shown[0].curve),
  });
  const undefinedHere = lines.every((one) => !Number.isFinite(miss(one)));
  return figure(kind.title, undefinedHere ? "needs positives and negatives" : areas(kind.area, shown), body);
}

// The report's exact areas. One taken from the kept thresholds would be off.
function areas(names, shown) {
  const nameIn = ({ content }) => names.find((name) => content.results.has(name));
  const area = (run) => run.content.results.get(nameIn(run))?.per_class?.[run.curve.class];
  const known = shown.filter((run) => Number.isFinite(area(run)));
  const value = (run) => h("span.area", {}, shown.length > 1 && swatch(run.style), score(area(run)));
  return known.length > 0 && [nameIn(known[0]), known.map(value)];
}

// `shown` holds for each run its `bins`.
export function reliabilityPlot(shown, remark, title = "Reliability") {
  const lines = shown.map(({ bins: { predicted, observed, count }, run, style }) => {
    const path = predicted.map((mean, bin) => [mean, observed[bin]]);
    const most = Math.max(...count);
    const rows = (bin) => [
      ["Predicted", predicted[bin].toFixed(2)],
      ["Observed", score(observed[bin])],
      ["Count", amount(count[bin])],
    ];
    return {
      path,
      style,
      kind: "thin",
      dots: path.map((point, bin) => [...point, 2 + 4 * Math.sqrt(count[bin] / most)]),
      targets: () => path.map((at, bin) => ({ at, title: run || "Reliability", rows: rows(bin) })),
    };
  });
  const [x, y] = ["Predicted probability", "Observed frequency"].map((axis) => ({ title: axis, range: UNIT }));
  return figure(title, remark, chart({ label: `${title} curve`, x, y, lines, guide: DIAGONAL }));
}
