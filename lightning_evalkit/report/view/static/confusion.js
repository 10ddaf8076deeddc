// The confusion card: the whole matrix for few classes, a movable part of it for many, a table for multilabel.

import { chooseClass } from "./choices.js";
import { shownClass } from "./content.js";
import { amount, shortThreshold } from "./format.js";
import { large } from "./large.js";
import { matrix } from "./matrix.js";
import { cellFilter } from "./mistakes.js";
import { stopFor } from "./stops.js";
import { numberColumn, percentColumn, table, textColumn } from "./table.js";
import { card, columns, dropdown, hint, segments } from "./widgets.js";

const WHOLE_UP_TO = 20;
const UNITS = [
  ["counts", "Counts"],
  ["true", "% of true"],
  ["predicted", "% of predicted"],
];

export const isLarge = ({ content }) => content.confusion?.size > WHOLE_UP_TO;

export function confusion(view) {
  const { panels, state, set } = view;
  const offered = (options, wish) => (options.some(([value]) => value === wish) ? wish : options[0][0]);
  const chosen = shownClass(view);
  const focuses = [
    ["confused", "Most confused classes"],
    ["class", `Confused with ${chosen}`],
    ["order", "In class order"],
  ];
  const unit = offered(UNITS, state.unit);
  const focus = offered(focuses, state.focus);
  const body = columns(panels, ({ content }) => {
    const filter = cellFilter(view, content);
    const title = unit === "counts" ? "Confusion matrix" : `Confusion matrix, % of ${unit}`;
    const options = { title, unit, focus, chosen, filter, printing: view.printing };
    if (content.label_confusion) return labels(view, content, options);
    if (!content.confusion) return null;
    if (content.task === "binary") return binary(view, content, options);
    const pick = (className) => chooseClass(set, className);
    if (isLarge({ content })) return large(view, content, { ...options, pick });
    const all = [...content.classes.keys()];
    return matrix(content, all, all, { ...options, pick });
  });
  if (!body) return card("Confusion matrix", null, hint("This report holds no confusion matrix."));
  return card(
    "Confusion matrix",
    [
      panels.some(isLarge) && dropdown("Classes to show", focuses, focus, (focus) => set({ focus, centre: null })),
      segments("Show as", UNITS, unit, (unit) => set({ unit })),
    ],
    body,
  );
}

// It follows the threshold's slider, and names its threshold.
function binary({ state }, content, options) {
  const curve = content.curves.get(content.classes[1]);
  let { confusion } = content;
  let threshold = content.threshold === null ? null : shortThreshold(content.thresholdOf(0));
  if (curve && state.threshold) {
    const { tn, fp, fn, tp, text } = stopFor(curve, state.threshold).point;
    const count = (row, column) => [tn, fp, fn, tp][2 * row + column];
    confusion = { count, true_totals: [tn + fp, fn + tp], predicted_totals: [tn + fn, fp + tp] };
    threshold = text;
  }
  const title = threshold ? `${options.title} at threshold ${threshold}` : options.title;
  return [
    threshold && hint(`At threshold ${threshold}`),
    matrix({ ...content, confusion }, [0, 1], [0, 1], { ...options, title }),
  ];
}

function labels(view, { classes, label_confusion, threshold, thresholdOf }, { unit, filter }) {
  // A label's cells are [tn, fp, fn, tp]: flipping bit 0 finds the other of the row, bit 1 of the column.
  const share = (cells, at) => cells[at] / (cells[at] + cells[at ^ (unit === "true" ? 1 : 2)]);
  const column = (title, at) => {
    const plain =
      unit === "counts"
        ? numberColumn(title, (label) => label_confusion[label][at], amount)
        : percentColumn(`${title} %`, (label) => share(label_confusion[label], at));
    // A mistake names a label that is absent as "not" that label.
    const name = (label, bit) => (at & bit ? classes[label] : `not ${classes[label]}`);
    const isFilter = (label) => filter && [1, 2].includes(at) && label_confusion[label][at] > 0;
    const cell = (label) =>
      isFilter(label) ? filter(name(label, 2), name(label, 1), plain.cell(label)) : plain.cell(label);
    return { ...plain, cell };
  };
  const heads = [
    textColumn("label", (label) => classes[label]),
    column("true pos.", 3),
    column("false pos.", 1),
    column("false neg.", 2),
    column("true neg.", 0),
    threshold !== null && numberColumn("at threshold", thresholdOf, shortThreshold),
  ];
  return table(view, "label confusion", heads.filter(Boolean), [...classes.keys()]);
}
