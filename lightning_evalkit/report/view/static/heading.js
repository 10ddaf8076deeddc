// What is on show: a line for each run, and what could not be read.

import { h } from "./dom.js";
import { counted, probability } from "./format.js";
import { runName } from "./widgets.js";

function facts({ entry, content }) {
  const { task, classes, rows, noun, scores, threshold, tuned_threshold } = content;
  const { units, aggregate, calibration } = content;
  const level = (title, value) =>
    value !== null &&
    `${title} ${Array.isArray(value) ? "per label" : probability(Number(value.toPrecision(6)))}`;
  return [
    task,
    task !== "binary" && counted(classes.length, ...noun),
    aggregate
      ? `${counted(entry.samples, "unit")} (the ${aggregate} of their samples)`
      : counted(entry.samples, "sample") + (units ? ` of ${counted(units, "unit")}` : ""),
    rows !== entry.samples && counted(rows, "counted row"),
    `read as ${calibration?.scores ?? scores}`,
    calibration &&
      `${calibration.applied ? "" : "fitted "}temperature ${Number(calibration.temperature.toPrecision(4))}`,
    level("threshold", threshold),
    level("tuned threshold", tuned_threshold),
  ];
}

function place({ stage, loader, moment, step }) {
  return [stage, loader, moment.label, moment.unit === "epoch" && `step ${step}`];
}

const joined = (parts) => parts.filter(Boolean).join(" · ");

export function heading({ tracks, choice }) {
  const line = (track) => {
    const { run, entry, content, problem, history } = track;
    const missing = history.length
      ? `No evaluation at ${choice.when === "best" ? `a defined ${choice.metric}` : choice.when}.`
      : "No evaluation of this stage and loader.";
    return h(
      "div.shown",
      { "data-run": run },
      h("h1", {}, run ? runName(track) : "Evaluation"),
      run && entry && h("span.place", {}, joined(place(entry))),
      content && h("span.hint", {}, joined(facts(track))),
      problem && h("span.problem", { role: "alert" }, problem),
      !entry && h("span.hint", {}, missing),
    );
  };
  return tracks.map(line);
}

export function notices({ unreadable, offline, choice }) {
  const steps = new Map();
  for (const { run, problem, step } of unreadable) {
    const key = JSON.stringify([run, problem]);
    if (!steps.has(key)) steps.set(key, { run, problem, step, more: -1 });
    steps.get(key).more += 1;
  }
  const notice = ({ run, problem, step, more }) =>
    `${run}, step ${step}${more ? ` and ${more} more` : ""}: ${problem}`;
  const problems = [
    offline && "TensorBoard does not answer. Trying again.",
    ...[...steps.values()].map(notice),
  ];
  const empty = choice.allRuns.length
    ? ["No run is selected", "Tick one or more runs to see them side by side."]
    : [
        "No evaluations yet",
        "Add EvalCallback() to a Trainer that logs to TensorBoard. This page updates by itself.",
      ];
  return [
    problems.filter(Boolean).map((text) => h("p.problem", { role: "alert" }, text)),
    !choice.runs.length && !offline && h("div.empty", {}, h("h1", {}, empty[0]), h("p", {}, empty[1])),
  ];
}
