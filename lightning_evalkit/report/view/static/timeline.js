// Turns the headers of all records into runs, and gives each evaluation its name and its place in time.

import { fits, inFit } from "./fits.js";
import { merit, numeric, percent } from "./format.js";
import { shortNames } from "./names.js";

// `headers` come oldest first. A run is {run, short, entries, abandoned, hyperparameters}.
export function timeline(headers, loggedHyperparameters) {
  const numbered = headers.map((header, written) => ({ ...header, written }));
  const runs = [...Map.groupBy(numbered, (header) => header.run)].flatMap(([folder, ofFolder]) =>
    fits(ofFolder).map(({ headers, abandoned }, index) => {
      const run = index ? `${folder} (fit ${index + 1})` : folder;
      const entries = headers.map((header) => ({ ...header, run, folder }));
      addRounds(entries);
      addMoments(entries);
      // A resumed fit can lose the record that had them.
      const own = [...ofFolder, ...headers].findLast((header) => header.hyperparameters)?.hyperparameters;
      const hyperparameters = new Map(Object.entries({ ...loggedHyperparameters.get(folder), ...own }));
      return { run, entries, abandoned, hyperparameters };
    }),
  );
  const short = shortNames(runs.map(({ run }) => run));
  return runs.map((run) => ({ ...run, short: short.get(run.run) }));
}

// An entry's `round` holds the loaders that were evaluated with the same weights.
function addRounds(entries) {
  const rounds = new Map();
  for (const entry of entries) {
    const differs = (other) =>
      ["step", "epoch", "checkpoint"].some((key) => other[key] !== entry[key]) || other.loader === entry.loader;
    if (rounds.get(entry.stage)?.some(differs) ?? true) rounds.set(entry.stage, []);
    entry.round = rounds.get(entry.stage);
    entry.round.push(entry);
  }
}

// A moment is {key, label, unit, at}. Equal keys go together across runs, and `at` is the place on the time axis.
function addMoments(entries) {
  const trained = entries.filter(inFit);
  const name = (entry) => (inFit(entry) ? `epoch ${entry.epoch}` : nameOutsideFit(entry, trained));
  const groups = Map.groupBy(entries, (entry) => JSON.stringify([entry.stage, entry.loader, name(entry)]));
  for (const group of [...groups.values()].filter(([first]) => inFit(first))) {
    group.forEach((entry, index) => (entry.moment = momentInEpoch(entry, index + 1, group.length)));
  }
  for (const group of [...groups.values()].filter(([first]) => !inFit(first))) {
    group.forEach((entry, index) => {
      const label = name(entry) + (index ? ` (${index + 1})` : "");
      entry.moment = { key: label, label, ...placeOutsideFit(entry, trained) };
    });
  }
}

// An epoch ends on its number, and its last evaluation stands for it.
function momentInEpoch({ epoch, batch, batches }, check, checks) {
  const share = batches ? Math.min(batch / batches, 1) : check / checks;
  const [whole, part] = [`epoch ${epoch}`, `epoch ${epoch}, check ${check}`];
  const isEnd = check === checks && share === 1;
  const label = isEnd ? whole : part + (batches ? ` (${percent(share)})` : "");
  return { key: check === checks ? whole : part, label, unit: "epoch", at: epoch - 1 + share };
}

function nameOutsideFit({ checkpoint, step, written }, trained) {
  if (checkpoint) return checkpoint.split(/[/\\]/).at(-1);
  if (!trained.length) return `step ${step}`;
  if (written < trained[0].written) return "before fit";
  return written > trained.at(-1).written ? "after fit" : `between fits, step ${step}`;
}

function placeOutsideFit({ checkpoint_step, step, written }, trained) {
  if (!trained.length) return { unit: "step", at: checkpoint_step ?? step };
  const sameWeights = (entry) =>
    Number.isInteger(checkpoint_step) ? entry.global_step <= checkpoint_step : entry.written < written;
  return { unit: "epoch", at: trained.findLast(sameWeights)?.moment.at ?? trained[0].epoch - 1 };
}

export const inOrder = (a, b) =>
  a.moment.unit.localeCompare(b.moment.unit) || a.moment.at - b.moment.at || a.written - b.written;

export const metricOf = (entry, name) => entry?.metrics.find((metric) => metric.name === name);
export const valueOf = (entry, name) => numeric(metricOf(entry, name)?.value);
export const meritOf = (entry, name) => merit(metricOf(entry, name), valueOf(entry, name));

// The earliest of the best, as a checkpoint callback would keep it.
export function best(entries, name) {
  const rated = entries.filter((entry) => !Number.isNaN(meritOf(entry, name)));
  return rated.reduce((a, b) => (meritOf(b, name) > meritOf(a, name) ? b : a), rated[0]);
}
