// The tables of classes, entity types, slices, conditions and mistakes.

import { shownClass } from "./content.js";
import { h } from "./dom.js";
import { amount, merit, numeric, score, span } from "./format.js";
import { numberColumn, table, textColumn } from "./table.js";
import { metricOf, valueOf } from "./timeline.js";
import { card, columns, hint, link } from "./widgets.js";

const FEW_CLASSES = 12;

function tableCard(title, remark, { panels }, render) {
  const body = columns(panels, render);
  return body && card(title, remark && hint(remark), body);
}

// Higher-is-better values between 0 and 1 get a bar.
const barred = (value) =>
  value >= 0 && value <= 1 ? h("span.bar", { style: `--level: ${value}` }, score(value)) : score(value);

// A metric's value for each class or entity type, above its interval if it has one.
function metricColumn({ name, higher }, values, intervals) {
  const value = (index) => numeric(values[index]);
  const cell = (index) => {
    const interval = intervals?.map((ends) => ends[index]);
    const shown = (higher ? barred : score)(value(index));
    return interval && interval[0] !== null ? [shown, h("small", {}, span(interval))] : shown;
  };
  return { title: name, value, cell };
}

export function entities(view) {
  return tableCard("Entity types", null, view, ({ content }) => {
    const results = [...content.results.values()].filter((result) => result.entity_types);
    if (!results.length) return false;
    const { names, support } = results[0].entity_types;
    const heads = [
      textColumn("entity type", (index) => names[index]),
      ...results.map((r) => metricColumn(r, r.entity_types.values, r.entity_types.intervals)),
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
    const pick = (name) =>
      task === "binary" ? name : link(name, () => view.set({ className: name }), name === chosen);
    const heads = [
      textColumn(
        noun[0],
        (index) => classes[index],
        (index) => pick(classes[index]),
      ),
      ...byClass.map((r) => metricColumn(r, r.per_class, r.class_intervals)),
      numberColumn("support", (index) => support[index], amount),
    ];
    const rank = byClass.find((result) => result.name === "f1") ?? byClass[0];
    const rows = [...classes.keys()];
    const weakestFirst = classes.length > FEW_CLASSES && rank;
    if (weakestFirst && Number.isFinite(rank.best)) {
      // The weakest are at both ends of such a column, so no order of it will do.
      const distance = (index) => Math.abs(rank.per_class[index] - rank.best) || 0;
      rows.sort((a, b) => distance(b) - distance(a));
      return table(view, "classes", heads, rows);
    }
    const order = weakestFirst && { by: `number ${rank.name}`, descending: !rank.higher };
    return table(view, "classes", heads, rows, { order });
  });
}

export function slices(view) {
  return tableCard("Slices", "The worst value of each metric is marked.", view, ({ entry, content }) => {
    const metrics = entry.metrics.map(({ value, interval }) => [value, ...(interval ?? [])]);
    const footer = { name: "all samples", samples: entry.samples, units: content.units, metrics };
    const group = ({ group, rows }) => {
      const column = (metric, index) => {
        const value = (row) => numeric(row.metrics[index][0]);
        const rating = (row) => merit(metric, value(row));
        const defined = rows.map(rating).filter((number) => !Number.isNaN(number));
        const worst = new Set(defined).size > 1 && Math.min(...defined);
        const cell = (row) => [
          h(row !== footer && rating(row) === worst ? "mark" : "span", {}, score(value(row))),
          row.metrics[index].length > 1 && h("small", {}, span(row.metrics[index].slice(1))),
        ];
        return { title: metric.name, value, cell };
      };
      const heads = [
        textColumn(group, (row) => row.name),
        !content.aggregate && numberColumn("samples", (row) => row.samples, amount),
        content.units && numberColumn("units", (row) => row.units, amount),
      ].filter(Boolean);
      return table(view, `slices by ${group}`, [...heads, ...entry.metrics.map(column)], rows, { footer });
    };
    return content.slices.length > 0 && content.slices.map(group);
  });
}

export function conditions(view) {
  return tableCard("Conditions", "Each loader, and its drop from the first.", view, ({ entry }) => {
    const rows = [...entry.round].sort((a, b) => a.position - b.position);
    const column = (metric) => {
      const { name } = metric;
      const cell = (row) => {
        const drop = merit(metric, valueOf(rows[0], name)) - merit(metric, valueOf(row, name));
        const { interval } = metricOf(row, name) ?? {};
        const compared = row !== rows[0] && !Number.isNaN(drop);
        return [
          h("span", {}, score(valueOf(row, name))),
          interval && h("small", {}, span(interval)),
          compared &&
            h(
              drop > 0 ? "small.drop" : "small",
              {},
              `${drop < 0 ? "gain" : "drop"} ${score(Math.abs(drop))}`,
            ),
        ];
      };
      return { title: name, value: (row) => valueOf(row, name), cell };
    };
    const label = (row) => row.loader ?? "(unnamed)";
    const heads = [
      textColumn("loader", label, (row) =>
        link(label(row), () => view.set({ loader: row.loader }), row.tag === entry.tag),
      ),
      numberColumn("samples", (row) => row.samples, amount),
    ];
    return rows.length > 1 && table(view, "conditions", [...heads, ...rows[0].metrics.map(column)], rows);
  });
}

export function mistakes(view) {
  const heads = [
    ...["id", "true", "predicted"].map((name) => textColumn(name, (row) => row[name])),
    numberColumn("confidence", (row) => numeric(row.confidence), score),
  ];
  return tableCard(
    "Most confident mistakes",
    null,
    view,
    ({ content }) => content.mistakes.length > 0 && table(view, "mistakes", heads, content.mistakes),
  );
}
