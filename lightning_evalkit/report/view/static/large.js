// A confusion matrix of many classes: a movable part of it, a map of the whole, and the list of confusions.

import { h } from "./dom.js";
import { exports } from "./exports.js";
import { amount } from "./format.js";
import { matrix } from "./matrix.js";
import { overview } from "./overview.js";
import { percentColumn, sortedBy, table, textColumn } from "./table.js";
import { hint, link } from "./widgets.js";

const WINDOW = 12;

const range = (start, length) => Array.from({ length }, (_, index) => start + index);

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

export function large(view, content, options) {
  const { classes, confusion } = content;
  const { errors, size, true_totals, largest_left_out } = confusion;
  const chosen = Math.max(classes.indexOf(options.chosen), 0);
  const ofChosen = errors.filter((cell) => cell.row === chosen || cell.column === chosen);
  const listed = options.focus === "class" ? ofChosen : errors;
  let [rows, across, frame] = [];
  if (options.focus === "order") {
    const start = (centre) => Math.max(Math.min(centre - WINDOW / 2, size - WINDOW), 0);
    const [row, column] = view.state.centre ?? [chosen, chosen];
    frame = { row: start(row), column: start(column), size: WINDOW };
    [rows, across] = [range(frame.row, WINDOW), range(frame.column, WINDOW)];
  } else if (options.focus === "class") {
    rows = across = involved(ofChosen, [chosen]);
  } else {
    rows = across = involved(errors, []);
  }
  const side = (title, end) =>
    textColumn(
      title,
      (cell) => classes[cell[end]],
      (cell) => link(classes[cell[end]], () => options.pick(classes[cell[end]])),
    );
  const heads = [
    side("true", "row"),
    side("predicted", "column"),
    {
      title: "count",
      value: (cell) => cell.count,
      cell: ({ row, column, count }) => options.filter?.(classes[row], classes[column], amount(count)) ?? amount(count),
    },
    percentColumn("% of true", (cell) => cell.count / true_totals[cell.row]),
  ];
  const legend = `All ${amount(size)} classes, with right answers in blue and mistakes in orange. Click to look closer.`;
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
          h("div", {}, hint(legend), exports("Map of the confusion matrix", { picture: true })),
        ),
        options.focus === "class" && hint(`The confusions of ${options.chosen}:`),
        table(view, "confusions", heads, listed, { size: 8, order: sortedBy(heads[2], true), whole: errors }),
      ),
    ),
    largest_left_out > 0 &&
      hint(
        `Too many cells to keep: a dot stands for a count of at most ${amount(largest_left_out)}, which is part of "others".`,
      ),
  ];
}
