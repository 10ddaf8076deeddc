// The metrics that are one number, a tile for each, and the findings.

import { h } from "./dom.js";
import { exports } from "./exports.js";
import { numeric, score, span } from "./format.js";
import { metricOf } from "./timeline.js";
import { columns, hint, runName } from "./widgets.js";

const METHODS = { wilson: "Wilson", delong: "DeLong", newcombe: "Newcombe" };

// The value and its interval on a scale that the runs of a tile share, so that overlaps show.
function strip({ value, interval }, style, [low, high]) {
  const x = (number) => `${high > low ? 4 + (92 * (numeric(number) - low)) / (high - low) : 50}%`;
  const finite = (...numbers) => numbers.map(numeric).every(Number.isFinite);
  return h(
    "svg.strip",
    { style, "aria-hidden": true },
    h("line.grid", { x1: 0, x2: "100%", y1: 5, y2: 5 }),
    interval && finite(...interval) && h("line.whisker", { x1: x(interval[0]), x2: x(interval[1]), y1: 5, y2: 5 }),
    finite(value) && h("circle.dot", { cx: x(value), cy: 5, r: 3.5 }),
  );
}

function tile(name, panels) {
  const rows = panels
    .map((panel) => ({
      ...panel,
      metric: metricOf(panel.entry, name),
      result: panel.content.results.get(name),
    }))
    .filter((row) => row.metric);
  const ends = rows
    .flatMap(({ metric }) => [metric.value, ...(metric.interval ?? [])])
    .map(numeric)
    .filter(Number.isFinite);
  const several = panels.length > 1;
  const row = ({ run, label, style, metric, result, content }) => {
    const method = result.interval_method?.replace(/\w+$/, (word) => METHODS[word] ?? word);
    const level = `${Number((content.confidence * 100).toPrecision(6))}%`;
    return h(
      "div.reading",
      { "data-run": run, title: run },
      several && runName({ run, label, style }),
      h("div.value", {}, h("b", {}, score(numeric(metric.value)))),
      metric.interval &&
        h(
          "div.interval",
          { title: `${level} interval (${method})` },
          h("small", {}, `${level} CI`),
          " ",
          span(metric.interval),
        ),
      result.error_bound !== null &&
        h("div.interval", {}, `error at most ${numeric(result.error_bound).toExponential(1)}`),
      several && metric.interval && strip(metric, style, [Math.min(...ends), Math.max(...ends)]),
    );
  };
  const averages = new Set(rows.map(({ result }) => result.average).filter(Boolean));
  const { best, higher } = rows[0].metric;
  const direction = Number.isFinite(best) ? `best at ${best}` : !higher && "lower is better";
  const remarks = [[...averages].join(" / "), direction].filter(Boolean);
  return h(
    "div.tile",
    { "data-metric": name },
    h("h2", { title: name }, name, " ", h("small", {}, remarks.join(", "))),
    h("div", {}, rows.map(row)),
  );
}

export function headline({ panels }) {
  const names = new Set(panels.flatMap(({ entry }) => entry.metrics.map((metric) => metric.name)));
  const reasons = new Map();
  for (const { entry, content } of panels) {
    for (const { name, interval } of entry.metrics) {
      const reason = !interval && content.results.get(name).interval_method;
      if (reason) reasons.set(reason, (reasons.get(reason) ?? new Set()).add(name));
    }
  }
  const row = ({ run, stage, loader, moment }, { name, value, interval }) => [
    ...(run ? [run, stage, loader, moment.label] : []),
    name,
    ...[value, ...(interval ?? [null, null])].map(numeric),
  ];
  const csv = () => [
    [...(panels[0].run ? ["run", "stage", "loader", "evaluation"] : []), "metric", "value", "low", "high"],
    ...panels.flatMap(({ entry }) => entry.metrics.map((metric) => row(entry, metric))),
  ];
  return (
    names.size > 0 && [
      h(
        panels.length > 1 ? "div.tiles.several" : "div.tiles",
        {},
        [...names].map((name) => tile(name, panels)),
      ),
      [...reasons].map(([reason, metrics]) => hint(`No interval for ${[...metrics].join(", ")}: ${reason}.`)),
      exports("metrics", { csv }),
    ]
  );
}

export function findings({ panels }) {
  const items = (label, entries) =>
    entries.map(({ text }) => h("li", {}, h(`span.tag.${label}`, {}, label), h("span", {}, text)));
  return columns(
    panels,
    ({ content: { findings, notes } }) =>
      findings.length + notes.length > 0 && h("ul.findings", {}, items("finding", findings), items("note", notes)),
  );
}
