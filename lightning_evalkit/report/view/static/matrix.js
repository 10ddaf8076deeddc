// Some rows and columns of a confusion matrix, as a shaded table.

import { h } from "./dom.js";
import { exports } from "./exports.js";
import { amount, inParts, percent } from "./format.js";
import { rest } from "./points.js";
import { link } from "./widgets.js";

const UPRIGHT_LETTERS = 5;
// About how many digits fit across a printed page, beside the names.
const PRINTED_DIGITS = 84;

// `unit` is "counts", "true" (shares of the row) or "predicted" (shares of the column).
// `pick(name)` chooses a class, and `filter` makes a cell show its mistakes.
export function matrix({ classes, confusion }, rows, columns, { title, unit, chosen, pick, filter, printing }) {
  const partial = columns.length < classes.length;
  const shareOf = (count, row, column) =>
    count / (unit === "predicted" ? confusion.predicted_totals[column] : confusion.true_totals[row]);

  function cell(row, column) {
    const count = confusion.count(row, column);
    const share = shareOf(count, row, column);
    const unknown = !count && row !== column && confusion.largest_left_out > 0;
    const size = unknown ? `at most ${amount(confusion.largest_left_out)}` : `${amount(count)} (${percent(share)})`;
    const title = `true ${classes[row]}, predicted ${classes[column]}: ${size}`;
    if (!count) return h("td.zero", { title }, unknown ? "·" : "0");
    // The root lets rare errors show.
    const level = row === column ? share : Math.sqrt(share);
    const kind = `td.${row === column ? "right" : "wrong"}${level > 0.7 ? ".strong" : ""}`;
    const text = unit === "counts" ? amount(count) : percent(share);
    const body = filter && row !== column ? filter(classes[row], classes[column], text) : text;
    return h(kind, { title, style: `--level: ${level}` }, body);
  }

  function others(row) {
    const count = rest(
      confusion.true_totals[row],
      columns.reduce((sum, column) => sum + confusion.count(row, column), 0),
    );
    const text = { counts: amount(count), true: percent(shareOf(count, row)), predicted: "" }[unit];
    return h("td.others", { title: `true ${classes[row]}, predicted as a class not shown: ${amount(count)}` }, text);
  }

  const upright = columns.length <= 3 || columns.every((column) => classes[column].length <= UPRIGHT_LETTERS);
  const head = (name) => h("th", { scope: "col", title: name }, h("span", {}, name));
  const side = (name) =>
    h("th", { scope: "row", title: name }, pick ? link(name, () => pick(name), name === chosen) : name);
  const kind = `table.matrix${upright ? "" : ".turned"}${columns.length <= 4 ? ".roomy" : ""}`;
  function grid(part, index, parts) {
    const hasOthers = partial && index === parts.length - 1;
    const corner = h("td.corner", {}, "predicted →", h("br"), "true ↓");
    const othersHead = hasOthers && h("th.others", { scope: "col" }, h("span", {}, "others"));
    const heads = h(
      "tr",
      {},
      corner,
      part.map((column) => head(classes[column])),
      othersHead,
    );
    const line = (row) =>
      h(
        "tr",
        {},
        side(classes[row]),
        part.map((column) => cell(row, column)),
        hasOthers && others(row),
      );
    const label = { "aria-label": "Confusion matrix, true classes in rows" };
    return h("div.scroll", {}, h(kind, label, h("thead", {}, heads), h("tbody", {}, rows.map(line))));
  }

  const digits = Math.max(...rows.map((row) => amount(confusion.true_totals[row]).length), 5) + 2;
  const parts = printing ? inParts(columns, Math.max(Math.floor(PRINTED_DIGITS / digits), 1)) : [columns];
  const saved = exports(title, { csv: () => wholeMatrix(classes, confusion), picture: true });
  return h("figure.matrices", {}, parts.map(grid), saved);
}

// The counts of all classes. A cell that the record left out is empty.
function wholeMatrix(classes, { count, largest_left_out }) {
  const cell = (row, column) => count(row, column) || (largest_left_out > 0 && row !== column ? null : 0);
  const line = (name, row) => [name, ...classes.map((_, column) => cell(row, column))];
  return [["true \\ predicted", ...classes], ...classes.map(line)];
}
