// The confusion card: the whole matrix for few classes, a movable part of it for many, a table for multilabel.

import { shownClass } from "./content.js";
import { h } from "./dom.js";
import { amount, percent } from "./format.js";
import { matrix } from "./matrix.js";
import { overview } from "./overview.js";
import { numberColumn, table, textColumn } from "./table.js";
import { card, columns, dropdown, hint, link, segments } from "./widgets.js";

const WHOLE_UP_TO = 20;
const WINDOW = 12;
const UNITS = [
  ["counts", "Counts"],
  ["true", "% of true"],
  ["predicted", "% of predicted"],
];

const range = (start, length) => Array.from({ length }, (_, index) => start + index);
export const isLarge = ({ content }) => content.confusion?.size > WHOLE_UP_TO;

export function confusion(view) {
  const { panels, state, set } = view;
  const options = {
    unit: state.unit ?? "counts",
    chosen: shownClass(view),
    focus: state.focus ?? "confused",
  };
  const body = columns(panels, ({ content }) => {
    if (content.label_confusion) return labels(view, content, options.unit);
    if (!content.confusion) return null;
    const pick = content.task === "binary" ? null : (className) => set({ className, centre: null });
    if (isLarge({ content })) return large(view, content, { ...options, pick });
    const all = range(0, content.classes.length);
    return matrix(content, all, all, { ...options, pick });
  });
  if (!body) return card("Confusion matrix", null, hint("This report holds no confusion matrix."));
  const focuses = [
    ["confused", "Most confused classes"],
    ["class", `Confused with ${options.chosen}`],
    ["order", "In class order"],
  ];
  return card(
    "Confusion matrix",
    [
      panels.some(isLarge) &&
        dropdown("Classes to show", focuses, options.focus, (focus) => set({ focus, centre: null })),
      segments("Show as", UNITS, options.unit, (unit) => set({ unit })),
    ],
    body,
  );
}

// The classes of the largest of `errors`, pairs side by side, filled up in class order.
function involved(errors, first) {
  const found = new Set(first);
  for (const { row, column } of errors) {
    if (found.size >= WINDOW) break;
    found.add(row).add(column);
  }
  for (let index = 0; found.size < WINDOW; index++) found.add(index);
  return [...found].slice(0, WINDOW);
}

function large(view, content, options) {
  const { classes, confusion } = content;
  const { errors, size, true_totals, largest_left_out } = confusion;
  const chosen = Math.max(classes.indexOf(options.chosen), 0);
  let [rows, across, frame] = [];
  if (options.focus === "order") {
    const start = (centre) => Math.max(Math.min(centre - WINDOW / 2, size - WINDOW), 0);
    const centre = view.state.centre ?? { row: chosen, column: chosen };
    frame = { row: start(centre.row), column: start(centre.column), size: WINDOW };
    [rows, across] = [range(frame.row, WINDOW), range(frame.column, WINDOW)];
  } else if (options.focus === "class") {
    rows = across = involved(
      errors.filter((cell) => cell.row === chosen || cell.column === chosen),
      [chosen],
    );
  } else {
    rows = across = involved(errors, []);
  }
  const side = (title, end) =>
    textColumn(
      title,
      (cell) => classes[cell[end]],
      (cell) => link(classes[cell[end]], () => view.set({ className: classes[cell[end]], focus: "class" })),
    );
  const heads = [
    side("true", "row"),
    side("predicted", "column"),
    numberColumn("count", (cell) => cell.count, amount),
    numberColumn("% of true", (cell) => cell.count / true_totals[cell.row], percent),
  ];
  return [
    h(
      "div.large",
      {},
      matrix(content, rows, across, options),
      h(
        "div.beside",
        {},
        h(
          "figure",
          {},
          overview(confusion, frame, (centre) => view.set({ focus: "order", centre })),
          hint(
            `All ${amount(size)} classes, with right answers in blue and mistakes in orange. Click to look closer.`,
          ),
        ),
        table(view, "confusions", heads, errors, {
          size: 8,
          order: { by: "number count", descending: true },
        }),
      ),
    ),
    largest_left_out > 0 &&
      hint(
        `Too many cells to keep: a dot stands for a count of at most ${amount(largest_left_out)}, which is part of "others".`,
      ),
  ];
}

function labels(view, { classes, label_confusion }, unit) {
  // A label's cells are [tn, fp, fn, tp]: flipping bit 0 finds the other of the row, bit 1 of the column.
  const column = (title, at) => {
    if (unit === "counts") return numberColumn(title, (label) => label_confusion[label][at], amount);
    const share = (cells) => cells[at] / (cells[at] + cells[at ^ (unit === "true" ? 1 : 2)]);
    return numberColumn(title, (label) => share(label_confusion[label]), percent);
  };
  const heads = [
    column("true pos.", 3),
    column("false pos.", 1),
    column("false neg.", 2),
    column("true neg.", 0),
  ];
  return table(
    view,
    "label confusion",
    [textColumn("label", (label) => classes[label]), ...heads],
    [...classes.keys()],
  );
}
