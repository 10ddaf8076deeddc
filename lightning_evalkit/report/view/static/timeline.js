// Orders the headers of all records by run, stage, loader and time, and picks those to show.

import { byName, merit, numeric } from "./format.js";

const RUNS_AT_FIRST = 3;
const unique = (values) => [...new Set(values)];

// `headers` come oldest first. Each gains its `moment` and its `round`: the loaders evaluated along with it.
export function timeline(headers) {
  const [rounds, repeats] = [new Map(), new Map()];
  return headers.map((header) => {
    const { run, stage, loader, epoch, step } = header;
    const stream = JSON.stringify([run, stage]);
    let round = rounds.get(stream);
    if (
      !round ||
      round.some((other) => other.step !== step || other.epoch !== epoch || other.loader === loader)
    ) {
      rounds.set(stream, (round = []));
    }
    const [unit, number] = epoch === null ? ["step", step] : ["epoch", epoch];
    const place = JSON.stringify([stream, loader, unit, number]);
    if (!repeats.has(place)) repeats.set(place, []);
    const siblings = repeats.get(place);
    const repeat = siblings.length;
    const label = `${unit} ${number}${repeat ? ` (${repeat + 1})` : ""}`;
    const entry = { ...header, round, moment: { unit, number, repeat, siblings, label } };
    siblings.push(entry);
    round.push(entry);
    return entry;
  });
}

export const metricOf = (entry, name) => entry.metrics.find((metric) => metric.name === name);
export const valueOf = (entry, name) => numeric(metricOf(entry, name)?.value);

// The earliest of the best, as a checkpoint callback would keep it.
export function best(entries, name) {
  const rating = (entry) => merit(metricOf(entry, name), valueOf(entry, name));
  const rated = entries.filter((entry) => !Number.isNaN(rating(entry)));
  return rated.reduce((a, b) => (rating(b) > rating(a) ? b : a), rated[0]);
}

export const inOrder = (a, b) => byName(a.unit, b.unit) || a.number - b.number || a.repeat - b.repeat;

// The choices on offer, and what the user's wishes in `state` come to among them.
export function select(entries, state) {
  const choose = (options, ...wishes) => wishes.find((wish) => options.includes(wish)) ?? options[0];
  const allRuns = unique(entries.map((entry) => entry.run));
  const wished = state.runs?.filter((run) => allRuns.includes(run)) ?? allRuns.slice(-RUNS_AT_FIRST);
  const runs = [...wished].sort(byName);
  const ofRuns = entries.filter((entry) => runs.includes(entry.run));
  const stages = unique(ofRuns.map((entry) => entry.stage));
  const stage = choose(
    stages,
    state.stage,
    "val",
    stages.find((name) => name.endsWith("/val")),
  );
  const ofStage = ofRuns.filter((entry) => entry.stage === stage);
  const loaders = unique([...ofStage].sort((a, b) => a.position - b.position).map((entry) => entry.loader));
  const loader = loaders.includes(state.loader) ? state.loader : loaders[0];
  const ofLoader = ofStage.filter((entry) => entry.loader === loader);
  const metrics = unique(ofLoader.flatMap((entry) => entry.metrics.map((metric) => metric.name)));
  const metric = choose(metrics, state.metric, "f1");
  const moments = [...new Map(ofLoader.map(({ moment }) => [moment.label, moment])).values()].sort(inOrder);
  const known =
    state.when === "best" ? metric !== undefined : moments.some(({ label }) => label === state.when);
  const when = known ? state.when : "last";
  const tracks = runs.map((run) => {
    const history = ofLoader.filter((entry) => entry.run === run);
    return { run, history, entry: entryAt(history, when, metric) };
  });
  return {
    allRuns: allRuns.sort(byName),
    runs,
    stages,
    stage,
    loaders,
    loader,
    metrics,
    metric,
    moments,
    when,
    tracks,
  };
}

function entryAt(history, when, metric) {
  if (when === "last") return history.at(-1);
  return when === "best" ? best(history, metric) : history.find((entry) => entry.moment.label === when);
}
