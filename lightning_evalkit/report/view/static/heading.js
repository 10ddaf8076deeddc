// What is on show: a line for each run, and what could not be read.

import { h } from "./dom.js";
import { inFit } from "./fits.js";
import { counted, shortThreshold } from "./format.js";
import { runName } from "./widgets.js";

function facts({ entry, content }) {
  const { task, classes, rows, noun, scores, threshold, tuned_threshold } = content;
  const { units, aggregate, calibration } = content;
  const level = (title, value) =>
    value !== null && `${title} ${Array.isArray(value) ? "per label" : shortThreshold(value)}`;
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

// A checkpoint's weights are not those of the step at which its evaluation was logged.
function place(entry) {
  const { stage, loader, moment, step, checkpoint, checkpoint_step } = entry;
  if (inFit(entry)) return [stage, loader, moment.label, `step ${step}`];
  if (!checkpoint) return [stage, loader, moment.label, moment.unit === "epoch" && `logged at step ${step}`];
  return [
    stage,
    loader,
    `checkpoint ${moment.label}`,
    checkpoint_step !== null && `weights of step ${checkpoint_step}`,
  ];
}

const joined = (parts) => parts.filter(Boolean).join(" · ");

export function heading({ tracks, choice, page }) {
  const line = (track) => {
    const { run, entry, content, problem, history, abandoned } = track;
    const missing = history.length
      ? `No evaluation at ${choice.when === "best" ? `a defined ${choice.metric}` : choice.when}.`
      : "No evaluation of this stage.";
    return h(
      "div.shown",
      { "data-run": run },
      h("h1", {}, page ? `Evaluation: ${page.title}` : runName({ ...track, label: track.short })),
      page && h("span.place", {}, `saved ${page.saved}`),
      !page && entry && h("span.place", { title: entry.checkpoint }, joined(place(entry))),
      content && h("span.hint", {}, joined(facts(track))),
      abandoned > 0 && h("span.hint", {}, `Resumed. Left out: ${counted(abandoned, "abandoned evaluation")}.`),
      problem && h("span.problem", { role: "alert" }, problem),
      !entry && h("span.hint", {}, missing),
    );
  };
  return tracks.map(line);
}

export function notices({ unreadable, offline, choice, state }) {
  const steps = new Map();
  for (const { run, problem, step } of unreadable) {
    const key = JSON.stringify([run, problem]);
    if (!steps.has(key)) steps.set(key, { run, problem, step, more: -1 });
    steps.get(key).more += 1;
  }
  const notice = ({ run, problem, step, more }) => `${run}, step ${step}${more ? ` and ${more} more` : ""}: ${problem}`;
  const absent = (state.runs ?? []).filter((run) => !choice.runs.includes(run));
  const problems = [
    offline && "TensorBoard does not answer. Trying again.",
    choice.rows.length > 0 &&
      absent.length > 0 &&
      `The address names runs that are not in these logs: ${absent.join(", ")}.`,
    ...[...steps.values()].map(notice),
  ];
  const advice = "Add EvalCallback() to a Trainer that logs to TensorBoard. This page updates by itself.";
  return [
    problems.filter(Boolean).map((text) => h("p.problem", { role: "alert" }, text)),
    !choice.rows.length && !offline && h("div.empty", {}, h("h1", {}, "No evaluations yet"), h("p", {}, advice)),
  ];
}
