// A table that sorts by any column, and gains a search box and pages when it is long.

import { h } from "./dom.js";
import { amount, byName } from "./format.js";
import { search } from "./widgets.js";

function sorted(rows, column, descending) {
  const keyed = rows.map((row) => [column.value(row), row]);
  const compare = column.text ? byName : (a, b) => (a > b) - (a < b);
  // Undefined values come last in both directions.
  keyed.sort(([a], [b]) => Number.isNaN(a) - Number.isNaN(b) || compare(a, b) * (descending ? -1 : 1));
  return keyed.map(([, row]) => row);
}

// A column is {title, value(row), cell(row), text}. Tables of one `name` share their order, so runs line up.
export function table({ state, set }, name, columns, rows, { footer, order, size = 12 } = {}) {
  const key = `table ${name}`;
  const { by, descending, page = 0, query = "" } = { ...order, ...state[key] };
  const change = (changes) => set({ [key]: { by, descending, query, page: 0, ...changes } });
  const id = (column) => `${column.text ? "text" : "number"} ${column.title}`;
  const long = rows.length > size;

  const texts = columns.filter((column) => column.text);
  const matches = (row) =>
    texts.some((column) => column.value(row).toLowerCase().includes(query.toLowerCase()));
  const found = long && query ? rows.filter(matches) : rows;
  const sorter = columns.find((column) => id(column) === by);
  const ordered = sorter ? sorted(found, sorter, descending) : found;
  const last = Math.max(Math.ceil(found.length / size) - 1, 0);
  const current = Math.min(page, last);
  const visible = ordered.slice(current * size, (current + 1) * size);

  const head = (column) => {
    const direction = column === sorter ? (descending ? "descending" : "ascending") : null;
    const onclick = () => change({ by: id(column), descending: column === sorter && !descending });
    return h(
      column.text ? "th.text" : "th",
      { scope: "col", "aria-sort": direction },
      h("button", { onclick }, column.title),
    );
  };
  const line = (row) =>
    h(
      "tr",
      {},
      columns.map((column) => h(column.text ? "td.text" : "td", {}, (column.cell ?? column.value)(row))),
    );
  const turn = (label, text, to) =>
    h(
      "button",
      {
        "aria-label": label,
        "aria-disabled": to < 0 || to > last,
        onclick: () => change({ page: Math.min(Math.max(to, 0), last) }),
      },
      text,
    );
  const range = `${amount(current * size + 1)}–${amount(current * size + visible.length)} of ${amount(found.length)}`;

  return h(
    "div.table",
    {},
    long &&
      h(
        "div.spread",
        {},
        search("Find", query, (query) => change({ query })),
        h("span.hint.range", {}, found.length ? range : "no match"),
        h("div.segments", {}, turn("Previous page", "‹", current - 1), turn("Next page", "›", current + 1)),
      ),
    h(
      "div.scroll",
      {},
      h(
        "table.data",
        { "aria-label": name },
        h("thead", {}, h("tr", {}, columns.map(head))),
        h("tbody", {}, visible.map(line)),
        footer && h("tfoot", {}, line(footer)),
      ),
    ),
  );
}

export const numberColumn = (title, value, format) => ({ title, value, cell: (row) => format(value(row)) });
export const textColumn = (title, value, cell) => ({ title, value, cell, text: true });
