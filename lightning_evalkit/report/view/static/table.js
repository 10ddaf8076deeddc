// A table that sorts by any column, saves itself as CSV, and gains a search box and pages when it is long.

import { h } from "./dom.js";
import { exports } from "./exports.js";
import { amount, inParts, percent } from "./format.js";
import { found, plainRows, sorted } from "./rows.js";
import { hint, search } from "./widgets.js";

const PRINTED_COLUMNS = 5;
const PRINTED_ROWS = 2000;

const idOf = (column) => column.id ?? `${column.text ? "text" : "number"} ${column.title}`;
export const sortedBy = (column, descending) => `${descending ? "-" : ""}${idOf(column)}`;

// A column is {title, value(row), cell(row), text}. It can have an `interval(row)`, `more` columns for the CSV file,
// and `isUndefined(row)`. Tables of one `name` share their order, so runs line up.
// `whole` holds the rows to save, if `rows` are only some of them.
export function table(view, name, columns, rows, { footer, order, whole = rows, size = 12, findFrom = size + 1 } = {}) {
  const { state, set } = view;
  const sort = state[`sort ${name}`] ?? order;
  const sorter = columns.find((column) => [false, true].some((descending) => sortedBy(column, descending) === sort));
  const descending = sorter && sort === sortedBy(sorter, true);
  const inOrder = (some) => (sorter ? sorted(some, sorter, descending) : some);

  const head = (column) => {
    const direction = column === sorter ? (descending ? "descending" : "ascending") : null;
    const next = sortedBy(column, column === sorter && !descending);
    const onclick = () => set({ [`sort ${name}`]: next, [`page ${name}`]: 0 });
    const attributes = { scope: "col", "aria-sort": direction };
    return h(
      column.text ? "th.text" : "th",
      attributes,
      view.printing ? column.title : h("button", { onclick }, column.title),
    );
  };
  const cell = (column, row) =>
    h(column.text ? "td.text" : "td", {}, column.cell ? column.cell(row) : h("span", {}, column.value(row)));
  const grid = (shownColumns, shownRows) => {
    const line = (row) =>
      h(
        "tr",
        {},
        shownColumns.map((column) => cell(column, row)),
      );
    const parts = [h("thead", {}, h("tr", {}, shownColumns.map(head))), h("tbody", {}, shownRows.map(line))];
    return h("div.scroll", {}, h("table.data", { "aria-label": name }, parts, footer && h("tfoot", {}, line(footer))));
  };
  if (view.printing) return printed(columns, inOrder(rows), grid);

  const isLong = rows.length >= findFrom;
  const query = isLong ? (state[`find ${name}`] ?? "") : "";
  const matching = found(inOrder(rows), columns, query);
  const last = Math.max(Math.ceil(matching.length / size) - 1, 0);
  const page = Math.min(state[`page ${name}`] ?? 0, last);
  const visible = matching.slice(page * size, (page + 1) * size);
  const turn = (label, text, to) => {
    const onclick = () => set({ [`page ${name}`]: Math.min(Math.max(to, 0), last) });
    return h("button", { "aria-label": label, "aria-disabled": to < 0 || to > last, onclick }, text);
  };
  const range = `${amount(page * size + 1)}–${amount(page * size + visible.length)} of ${amount(matching.length)}`;
  const pages = h("div.segments", {}, turn("Previous page", "‹", page - 1), turn("Next page", "›", page + 1));
  const tools = [
    search("Find", query, (text) => set({ [`find ${name}`]: text, [`page ${name}`]: 0 })),
    h("span.hint.range", {}, matching.length ? range : "no match"),
    rows.length > size && pages,
  ];
  const csv = () => plainRows([...inOrder(whole), ...(footer ? [footer] : [])], columns);
  return h("div.table", {}, isLong && h("div.spread", {}, tools), grid(columns, visible), exports(name, { csv }));
}

// Paper neither scrolls nor turns pages: all rows follow each other, and further columns continue below.
function printed([first, ...others], rows, grid) {
  const parts = others.length ? inParts(others, PRINTED_COLUMNS) : [[]];
  const isCut = rows.length > PRINTED_ROWS;
  return h(
    "div.table",
    {},
    parts.map((part) => grid([first, ...part], rows.slice(0, PRINTED_ROWS))),
    isCut && hint(`The first ${amount(PRINTED_ROWS)} of ${amount(rows.length)} rows. The page's CSV file has all.`),
  );
}

export const numberColumn = (title, value, format) => ({ title, value, cell: (row) => format(value(row)) });
export const percentColumn = (title, share) => ({
  title,
  value: (row) => 100 * share(row),
  cell: (row) => percent(share(row)),
});
export const textColumn = (title, value, cell) => ({ title, value, cell, text: true });
