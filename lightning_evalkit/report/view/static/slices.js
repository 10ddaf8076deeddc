// The tables of slices, and that of the loaders which were evaluated together.

import { h } from "./dom.js";
import { amount, merit, numeric, score, span } from "./format.js";
import { numberColumn, table, textColumn } from "./table.js";
import { meritOf, metricOf, valueOf } from "./timeline.js";
import { link, loaderName, tableCard } from "./widgets.js";

const ROWS_PER_PAGE = 12;
const CANNOT_MEASURE = "This slice lacks a class that the metric needs, so it does not count for the worst.";

// The worst is that of `Report.worst_slice`. No value is marked if all are equal.
function sliceColumn(metric, index, rows) {
  const value = (row) => numeric(row.metrics[index][0]);
  const interval = (row) => (row.metrics[index].length > 1 ? row.metrics[index].slice(1) : null);
  const isUndefined = (row) => row.uninformative?.includes(index) || Number.isNaN(value(row));
  const rating = (row) => (isUndefined(row) ? NaN : merit(metric, value(row)));
  const lowest = Math.min(...rows.map(rating).filter((number) => !Number.isNaN(number)));
  const worst = rows.filter((row) => rating(row) === lowest);
  const marked = worst.length < rows.length ? worst : [];
  const cell = (row) => [
    isUndefined(row)
      ? h("span.undefined", { title: CANNOT_MEASURE }, score(value(row)))
      : h(marked.includes(row) ? "mark" : "span", {}, score(value(row))),
    interval(row) && !isUndefined(row) && h("small", {}, span(interval(row))),
  ];
  return { title: metric.name, value, interval, isUndefined, cell, marked };
}

export function slices(view) {
  const remark = "The worst value of each metric is marked. Grey values lack a class, and do not count.";
  return tableCard("Slices", remark, view, ({ entry, content }) => {
    const metrics = entry.metrics.map(({ value, interval }) => [value, ...(interval ?? [])]);
    const footer = { name: "all samples", samples: entry.samples, units: content.units, metrics };
    const group = ({ group, rows }) => {
      const sizes = [
        !content.aggregate && numberColumn("samples", (row) => row.samples, amount),
        content.units && numberColumn("units", (row) => row.units, amount),
      ];
      const isMeasured = (column) => rows.some((row) => !Number.isNaN(column.value(row)));
      const values = entry.metrics.map((metric, index) => sliceColumn(metric, index, rows)).filter(isMeasured);
      // Each metric's worst slice belongs on the first page, before others that are only as bad.
      const first = [...values.flatMap(({ marked }) => marked.slice(0, 1)), ...values.flatMap(({ marked }) => marked)];
      const ordered = rows.length > ROWS_PER_PAGE ? [...new Set([...first, ...rows])] : rows;
      const heads = [textColumn(group, (row) => row.name), ...sizes.filter(Boolean), ...values];
      return table(view, `slices by ${group}`, heads, ordered, { footer, size: ROWS_PER_PAGE });
    };
    return content.slices.length > 0 && content.slices.map(group);
  });
}

function conditionColumn(name, first) {
  const value = (row) => valueOf(row, name);
  const interval = (row) => metricOf(row, name)?.interval;
  const drop = (row) => (row === first ? NaN : meritOf(first, name) - meritOf(row, name));
  const change = (size) =>
    h(size > 0 ? "small.drop" : "small", {}, `${size < 0 ? "gain" : "drop"} ${score(Math.abs(size))}`);
  const cell = (row) => [
    h("span", {}, score(value(row))),
    interval(row) && h("small", {}, span(interval(row))),
    !Number.isNaN(drop(row)) && change(drop(row)),
  ];
  return { title: name, value, interval, cell, more: [{ title: `${name} drop`, value: drop }] };
}

export function conditions(view) {
  const choose = (loader) => view.set({ loaders: [...new Set([loader, ...(view.state.loaders ?? [])])] });
  return tableCard("Conditions", "Each loader, and its drop from the first.", view, ({ entry }) => {
    const rows = entry.round.toSorted((a, b) => a.position - b.position);
    const name = (row) => loaderName(row.loader);
    const heads = [
      textColumn("loader", name, (row) => link(name(row), () => choose(row.loader), row.tag === entry.tag)),
      numberColumn("samples", (row) => row.samples, amount),
      ...rows[0].metrics.map((metric) => conditionColumn(metric.name, rows[0])),
    ];
    return rows.length > 1 && table(view, "conditions", heads, rows);
  });
}
