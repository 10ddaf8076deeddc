// The table of all runs: their metrics, the best of each, and the hyperparameters that differ.

import { h } from "./dom.js";
import { amount, byName, score, span } from "./format.js";
import { latestStage } from "./selection.js";
import { numberColumn, table, textColumn } from "./table.js";
import { meritOf, metricOf, valueOf } from "./timeline.js";
import { card, checkbox, hint, link, loaderName, runName } from "./widgets.js";

const ROWS_PER_PAGE = 100;
const FIND_FROM = 9;

const samples = (row) => row.entry?.samples ?? NaN;

export function runs(view) {
  const { choice } = view;
  const { rows, stage, metric, metrics, when } = choice;
  if (rows.length < 2 && choice.runs.length === rows.length) return null;
  const hasSeveralLoaders = new Set(rows.filter((row) => row.entry).map((row) => row.loader)).size > 1;
  // Values from another loader are about other data, so they do not compete.
  const competing = rows.filter((row) => row.entry && (!hasSeveralLoaders || row.loader === choice.loader));
  const columns = [
    runColumn(view),
    textColumn("evaluation", (row) => row.entry?.moment.label ?? "none"),
    hasSeveralLoaders && textColumn("loader", (row) => (row.entry ? loaderName(row.loader) : "")),
    // A trial on a few batches can have the best values, so it must stand out.
    new Set(competing.map(samples)).size > 1 &&
      numberColumn("samples", samples, (count) => (count ? amount(count) : "–")),
    ...metrics.map((name) => metricColumn(name, competing)),
    ...hyperparameterColumns(rows),
  ];
  const rating = (row) => meritOf(row.entry, metric);
  const bestFirst = rows.toSorted(
    (a, b) => Number.isNaN(rating(a)) - Number.isNaN(rating(b)) || rating(b) - rating(a) || byName(a.run, b.run),
  );
  const moment = { last: "each run's last evaluation", best: `each run's best evaluation by ${metric}` }[when] ?? when;
  const scope = hasSeveralLoaders ? ` on ${loaderName(choice.loader)}` : "";
  const mark = competing.length > 1 ? `The best value${scope} is marked. ` : "";
  return card(
    "Runs",
    hint(`${stage}, ${moment}. ${mark}Tick runs to compare them.`),
    table(view, "runs", columns.filter(Boolean), bestFirst, { size: ROWS_PER_PAGE, findFrom: FIND_FROM }),
  );
}

function runColumn({ choice, set }) {
  function tick(runs) {
    const entries = choice.rows.filter((row) => runs.includes(row.run)).flatMap((row) => row.entries);
    const lacksStage = entries.length > 0 && !entries.some((entry) => entry.stage === choice.stage);
    set({ runs, ...(lacksStage && { stage: latestStage(entries) }) });
  }
  const cell = ({ run, short }) => {
    const style = choice.tracks.find((track) => track.run === run)?.style ?? "--run: transparent";
    const toggle = (on) => tick(on ? [...choice.runs, run] : choice.runs.filter((other) => other !== run));
    const box = checkbox(runName({ run, label: short, style }), choice.runs.includes(run), toggle);
    box.querySelector("input").setAttribute("aria-label", run);
    const only = link("only", () => tick([run]));
    only.setAttribute("aria-label", `Only ${run}`);
    return h("div.tick", {}, box, only);
  };
  return textColumn("run", (row) => row.run, cell);
}

function metricColumn(name, competing) {
  const ratings = competing.map((row) => meritOf(row.entry, name)).filter((rating) => !Number.isNaN(rating));
  const highest = ratings.length > 1 && Math.max(...ratings);
  const value = (row) => valueOf(row.entry, name);
  const interval = (row) => metricOf(row.entry, name)?.interval;
  const cell = (row) => {
    const isBest = meritOf(row.entry, name) === highest && competing.includes(row);
    return [
      h(isBest ? "mark.best" : "span", {}, score(value(row))),
      interval(row) && h("small", {}, span(interval(row))),
    ];
  };
  return { title: name, value, interval, cell };
}

// Only fractions are rounded, because a seed needs all its digits.
function setting(value = "–") {
  const isFraction = typeof value === "number" && !Number.isInteger(value);
  return String(isFraction ? Number(value.toPrecision(6)) : value);
}

function hyperparameterColumns(rows) {
  // A run that logged none would make all of them differ.
  const known = rows.map((row) => row.hyperparameters).filter((values) => values.size);
  const names = [...new Set(known.flatMap((values) => [...values.keys()]))].sort(byName);
  const differing = names.filter((name) => new Set(known.map((values) => values.get(name))).size > 1);
  return differing.map((name) => {
    const value = (row) => row.hyperparameters.get(name);
    const isNumber = known.every((values) => typeof (values.get(name) ?? 0) === "number");
    const cell = (row) => h("span.setting", {}, setting(value(row)));
    const sortValue = isNumber ? (row) => value(row) ?? NaN : (row) => String(value(row) ?? "");
    return { title: name, id: `hyperparameter ${name}`, value: sortValue, cell, text: !isNumber };
  });
}
