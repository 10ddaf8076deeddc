// Some rows and columns of a confusion matrix, as a shaded table.

import { h } from "./dom.js";
import { amount, percent } from "./format.js";
import { rest } from "./points.js";
import { link } from "./widgets.js";

const UPRIGHT_LETTERS = 5;

// `unit` is "counts", "true" (shares of the row) or "predicted" (shares of the column).
export function matrix({ classes, confusion }, rows, columns, { unit, chosen, pick }) {
  const partial = columns.length < classes.length;
  const shareOf = (count, row, column) =>
    count / (unit === "predicted" ? confusion.predicted_totals[column] : confusion.true_totals[row]);

  function cell(row, column) {
    const count = confusion.count(row, column);
    const share = shareOf(count, row, column);
    const unknown = !count && row !== column && confusion.largest_left_out > 0;
    const size = unknown
      ? `at most ${amount(confusion.largest_left_out)}`
      : `${amount(count)} (${percent(share)})`;
    const title = `true ${classes[row]}, predicted ${classes[column]}: ${size}`;
    if (!count) return h("td.zero", { title }, unknown ? "·" : "0");
    // The root lets rare errors show.
    const level = row === column ? share : Math.sqrt(share);
    const kind = `td.${row === column ? "right" : "wrong"}${level > 0.7 ? ".strong" : ""}`;
    return h(kind, { title, style: `--level: ${level}` }, unit === "counts" ? amount(count) : percent(share));
  }

  function others(row) {
    const count = rest(
      confusion.true_totals[row],
      columns.reduce((sum, column) => sum + confusion.count(row, column), 0),
    );
    const text = { counts: amount(count), true: percent(shareOf(count, row)), predicted: "" }[unit];
    return h(
      "td.others",
      { title: `true ${classes[row]}, predicted as a class not shown: ${amount(count)}` },
      text,
    );
  }

  const upright = columns.length <= 3 || columns.every((column) => classes[column].length <= UPRIGHT_LETTERS);
  const head = (name) => h("th", { scope: "col", title: name }, h("span", {}, name));
  const side = (name) =>
    h("th", { scope: "row", title: name }, pick ? link(name, () => pick(name), name === chosen) : name);
  const kind = `table.matrix${upright ? "" : ".turned"}${columns.length <= 4 ? ".roomy" : ""}`;
  return h(
    "div.scroll",
    {},
    h(
      kind,
      { "aria-label": "Confusion matrix, true classes in rows" },
      h(
        "thead",
        {},
        h(
          "tr",
          {},
          h("td.corner", {}, "predicted →", h("br"), "true ↓"),
          columns.map((column) => head(classes[column])),
          partial && h("th.others", { scope: "col" }, h("span", {}, "others")),
        ),
      ),
      h(
        "tbody",
        {},
        rows.map((row) =>
          h(
            "tr",
            {},
            side(classes[row]),
            columns.map((column) => cell(row, column)),
            partial && others(row),
          ),
        ),
      ),
    ),
  );
}
