// The ROC, precision-recall and reliability charts.

import { chart } from "./chart.js";
import { h } from "./dom.js";
import { exports } from "./exports.js";
import { amount, score } from "./format.js";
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

// `saved` is the {title, csv} of the files that the figure can be saved as.
export const figure = (title, remark, body, saved) =>
  h(
    "figure",
    {},
    h("figcaption", {}, h("b", {}, title), h("span.hint", {}, remark)),
    body,
    exports(saved.title, { csv: saved.csv, picture: true }),
  );

const CSV_COLUMNS = ["threshold", "logit", "tp", "fp", "fn", "tn", "precision", "recall", "fpr", "f1"];

// Every saved point of every line in the chart.
const curveRows = (drawn) => [
  ["run", "class", ...CSV_COLUMNS],
  ...drawn.flatMap(({ run, curve }) =>
    points(curve).map((point) => [run, curve.name, ...CSV_COLUMNS.map((name) => point[name])]),
  ),
];

export function curvePlot(kind, shown, { state, set, panels }) {
  const at = (point) => [point[kind.x[0]], point[kind.y[0]]];
  const line = (curve, run, extra) => ({
    path: corners(curve).map(at),
    targets: () =>
      points(curve).map((point) => ({
        at: at(point),
        title: panels.length > 1 ? run : curve.name,
        rows: [
          ["Threshold", point.text],
          ...[kind.y, kind.x].map(([name, title]) => [title, score(point[name])]),
          ["F1", score(point.f1)],
        ],
        pick: () => set({ className: curve.name, threshold: point.text }),
      })),
    ...extra,
  });
  const lines = shown.map((one) => {
    const [areaName, area] = areaOf(kind, one);
    const name = [one.label, Number.isFinite(area) && `${areaName} ${score(area)}`].filter(Boolean).join(": ");
    return line(one.curve, one.run, { name, style: one.style, marker: at(one.point) });
  });
  const { curves } = shown[0].content;
  const others = panels.length === 1 && curves.size <= MOST_FAINT_LINES ? [...curves.values()] : [];
  const otherCurves = others.filter((curve) => curve !== shown[0].curve);
  const faint = otherCurves.map((curve) => line(curve, "", { kind: "faint" }));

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
  const saved = {
    title: `${kind.title} curve of ${shown[0].curve.name}`,
    csv: () => curveRows([...shown, ...otherCurves.map((curve) => ({ run: shown[0].run, curve }))]),
  };
  return figure(kind.title, undefinedHere ? "needs positives and negatives" : areas(kind, shown), body, saved);
}

// The name and the value of the report's exact area. One taken from the saved thresholds would be off.
function areaOf(kind, { content, curve }) {
  const name = kind.area.find((one) => content.results.has(one));
  return [name, content.results.get(name)?.per_class?.[curve.class]];
}

function areas(kind, shown) {
  const known = shown.filter((run) => Number.isFinite(areaOf(kind, run)[1]));
  if (!known.length) return null;
  const value = (run) =>
    h("span.area", { title: run.run }, shown.length > 1 && swatch(run.style), score(areaOf(kind, run)[1]));
  const [{ content, curve }] = known;
  const whose = content.task === "binary" ? "" : ` of ${content.noun[0]} ${curve.name}`;
  return [areaOf(kind, known[0])[0] + whose, " ", known.map(value)];
}

// `shown` holds for each run its `bins`. `subject` says whose they are, in a saved file.
export function reliabilityPlot(shown, remark, { title = "Reliability", subject } = {}) {
  const lines = shown.map(({ bins: { predicted, observed, count }, run, label, style }) => {
    const path = predicted.map((mean, bin) => [mean, observed[bin]]);
    const most = Math.max(...count);
    const rows = (bin) => [
      ["Predicted", predicted[bin].toFixed(2)],
      ["Observed", score(observed[bin])],
      ["Count", amount(count[bin])],
    ];
    return {
      name: label,
      path,
      style,
      kind: "thin",
      dots: path.map((point, bin) => [...point, 2 + 4 * Math.sqrt(count[bin] / most)]),
      targets: () => path.map((at, bin) => ({ at, title: run || "Reliability", rows: rows(bin) })),
    };
  });
  const [x, y] = ["Predicted probability", "Observed frequency"].map((axis) => ({ title: axis, range: UNIT }));
  const binRows = ({ run, bins }) => bins.count.map((count, i) => [run, bins.predicted[i], bins.observed[i], count]);
  const saved = {
    title: `${title} curve${subject ? ` of ${subject}` : ""}`,
    csv: () => [["run", "predicted", "observed", "count"], ...shown.flatMap(binRows)],
  };
  return figure(title, remark, chart({ label: `${title} curve`, x, y, lines, guide: DIAGONAL }), saved);
}
