// The choices on offer, and what the user's wishes come to among them.

import { byName } from "./format.js";
import { best, inOrder } from "./timeline.js";

const RUNS_AT_FIRST = 3;
const unique = (values) => [...new Set(values)];
const choose = (options, ...wishes) => wishes.find((wish) => options.includes(wish)) ?? options[0];
const loadersOf = (entries) => unique(entries.toSorted((a, b) => a.position - b.position).map((e) => e.loader));

// The stage that was evaluated last, as that is what the terminal has just printed.
export function latestStage(entries) {
  const evaluations = entries.filter(({ stage }) => !/(^|\/)train(-\d+)?$/.test(stage));
  const candidates = evaluations.length ? evaluations : entries;
  return candidates.reduce((a, b) => (b.written > a.written ? b : a), candidates[0])?.stage;
}

// `rows` has one item for each run, with its `history` and the `entry` on show. `tracks` are the ticked ones.
export function select(allRuns, state) {
  const everything = allRuns.flatMap((run) => run.entries);
  const stages = unique(everything.map((entry) => entry.stage));
  const wishedEntries = everything.filter((entry) => state.runs?.includes(entry.run));
  const stage = choose(stages, state.stage, latestStage(wishedEntries), latestStage(everything));

  // A run takes the loader that was chosen last among those that it has.
  const histories = allRuns.map((run) => {
    const ofStage = run.entries.filter((entry) => entry.stage === stage);
    const loaders = loadersOf(ofStage);
    const loader = [...(state.loaders ?? []), loaders[0]].find((name) => loaders.includes(name));
    return { ...run, loaders, loader, history: ofStage.filter((entry) => entry.loader === loader) };
  });
  const metrics = unique(histories.flatMap(({ history }) => history.flatMap((e) => e.metrics.map((m) => m.name))));
  const metric = choose(metrics, state.metric, "f1");
  const keys = new Set(histories.flatMap(({ history }) => history.map((entry) => entry.moment.key)));
  const isKnown = state.when === "best" ? metric !== undefined : keys.has(state.when);
  const when = isKnown ? state.when : "last";
  const rows = histories.map((row) => ({ ...row, entry: entryAt(row.history, when, metric) }));

  const wished = state.runs ?? runsAtFirst(rows, metric);
  const tracks = labelled(rows.filter((row) => wished.includes(row.run)).sort((a, b) => byName(a.run, b.run)));
  const loaders = unique(tracks.flatMap((track) => track.loaders));
  const loader = [...(state.loaders ?? []), loaders[0]].find((name) => loaders.includes(name));
  const inTime = tracks.flatMap((track) => track.history).sort(inOrder);
  // Of equal keys the latest sets the place, so the end of an epoch comes after all its checks.
  const moments = [...new Map(inTime.toReversed().map(({ moment }) => [moment.key, moment])).values()].reverse();
  const runs = tracks.map((track) => track.run);
  return { rows, tracks, runs, stages, stage, loaders, loader, metrics, metric, moments, when };
}

// Runs on different loaders are named with them.
function labelled(tracks) {
  const differ = new Set(tracks.filter((track) => track.entry).map((track) => track.loader)).size > 1;
  const label = ({ short, loader }) => (differ && loader ? `${short} · ${loader}` : short);
  return tracks.map((track) => ({ ...track, label: label(track) }));
}

// The winner, and those that started last.
function runsAtFirst(rows, metric) {
  const evaluated = rows.filter((row) => row.entry);
  const winner = best(
    evaluated.map((row) => row.entry),
    metric,
  );
  const newestFirst = evaluated.map((row) => row.run).reverse();
  return unique([...(winner ? [winner.run] : []), ...newestFirst]).slice(0, RUNS_AT_FIRST);
}

function entryAt(history, when, metric) {
  if (when === "last") return history.at(-1);
  return when === "best" ? best(history, metric) : history.find((entry) => entry.moment.key === when);
}
