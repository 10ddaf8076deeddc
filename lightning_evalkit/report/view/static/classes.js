// The tables of classes and of entity types.

import { chooseClass } from "./choices.js";
import { shownClass } from "./content.js";
import { h } from "./dom.js";
import { amount, numeric, score, span } from "./format.js";
import { numberColumn, sortedBy, table, textColumn } from "./table.js";
import { link, tableCard } from "./widgets.js";

const FEW_CLASSES = 12;

// Higher-is-better values between 0 and 1 get a bar.
const barred = (value) =>
  value >= 0 && value <= 1 ? h("span.bar", { style: `--level: ${value}` }, score(value)) : score(value);

// A metric's value for each class or entity type, above its interval if it has one.
// One without samples is not weak but unknown, so it sorts last.
function metricColumn({ name, higher }, values, intervals, support) {
  const value = (index) => numeric(values[index]);
  const interval = (index) => (intervals && intervals[0][index] !== null ? intervals.map((ends) => ends[index]) : null);
  const cell = (index) => [
    (higher ? barred : score)(value(index)),
    interval(index) && h("small", {}, span(interval(index))),
  ];
  return { title: name, value, interval, cell, isUndefined: (index) => !support[index] };
}

export function entities(view) {
  return tableCard("Entity types", null, view, ({ content }) => {
    const results = [...content.results.values()].filter((result) => result.entity_types);
    if (!results.length) return false;
    const { names, support } = results[0].entity_types;
    const heads = [
      textColumn("entity type", (index) => names[index]),
      ...results.map((r) => metricColumn(r, r.entity_types.values, r.entity_types.intervals, support)),
      numberColumn("entities", (index) => support[index], amount),
    ];
    return table(view, "entity types", heads, [...names.keys()]);
  });
}

export function classes(view) {
  const chosen = shownClass(view);
  const title = view.panels[0].content.task === "multilabel" ? "Labels" : "Classes";
  return tableCard(title, null, view, ({ content: { classes, support, results, noun, task } }) => {
    const byClass = [...results.values()].filter((result) => result.per_class);
    const pick = (name) => (task === "binary" ? name : link(name, () => chooseClass(view.set, name), name === chosen));
    const heads = [
      textColumn(
        noun[0],
        (index) => classes[index],
        (index) => pick(classes[index]),
      ),
      ...byClass.map((r) => metricColumn(r, r.per_class, r.class_intervals, support)),
      numberColumn("support", (index) => support[index], amount),
    ];
    const rank = byClass.find((result) => result.name === "f1") ?? byClass[0];
    const rows = [...classes.keys()];
    const weakestFirst = classes.length > FEW_CLASSES && rank;
    if (weakestFirst && Number.isFinite(rank.best)) {
      // The weakest are at both ends of such a column, so no order of it will do.
      const distance = (index) => (support[index] && Math.abs(rank.per_class[index] - rank.best)) || 0;
      rows.sort((a, b) => distance(b) - distance(a));
      return table(view, "classes", heads, rows);
    }
    const order = weakestFirst && sortedBy({ title: rank.name }, !rank.higher);
    return table(view, "classes", heads, rows, { order });
  });
}
