// The rows of a table: found, sorted, and as plain values.

import { byName, numeric } from "./format.js";

// A row that is exactly what was typed comes before those that only contain it.
export function found(rows, columns, query) {
  const wanted = query.trim().toLowerCase();
  if (!wanted) return rows;
  const texts = (row) => columns.filter((column) => column.text).map((column) => column.value(row).toLowerCase());
  const matching = rows.filter((row) => texts(row).some((text) => text.includes(wanted)));
  const isExact = (row) => texts(row).some((text) => text.trim() === wanted);
  return [...matching.filter(isExact), ...matching.filter((row) => !isExact(row))];
}

// Undefined values come last in both directions.
export function sorted(rows, column, descending) {
  const keyed = rows.map((row) => [column.isUndefined?.(row) ? NaN : column.value(row), row]);
  const compare = column.text ? byName : (a, b) => (a > b) - (a < b);
  keyed.sort(([a], [b]) => Number.isNaN(a) - Number.isNaN(b) || compare(a, b) * (descending ? -1 : 1));
  return keyed.map(([, row]) => row);
}

// The titles, and then each row, unrounded. An interval takes two more columns.
export function plainRows(rows, columns) {
  const plainColumns = columns.flatMap(({ title, value, interval, more = [] }) => {
    const end = (name, index) => ({ title: `${title} ${name}`, value: (row) => numeric(interval(row)?.[index]) });
    const hasIntervals = interval && rows.some(interval);
    return [{ title, value }, ...(hasIntervals ? ["low", "high"].map(end) : []), ...more];
  });
  return [plainColumns.map(({ title }) => title), ...rows.map((row) => plainColumns.map(({ value }) => value(row)))];
}
