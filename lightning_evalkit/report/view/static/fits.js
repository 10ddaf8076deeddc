// Finds where a training went back in time within one log folder: it was resumed, or it started anew.

export const inFit = (header) => header.epoch !== null;

// Records of version 1 know only the step at which they were logged, which can be the epoch.
const isDetailed = (header) => Number.isInteger(header.global_step);

// Negative if `a` is earlier in the training than `b`.
function compare(a, b) {
  if (a.epoch !== b.epoch) return a.epoch - b.epoch;
  if (isDetailed(a) && isDetailed(b)) return a.global_step - b.global_step || a.batch - b.batch;
  return a.step - b.step;
}

const sameSeries = (a, b) => a.stage === b.stage && a.loader === b.loader;

function goesBack(header, previous) {
  const sharesStepWithinEpoch = !isDetailed(header) && header.step === header.epoch;
  return compare(header, previous) < (sharesStepWithinEpoch ? 0 : 1);
}

function isAbandoned(old, header) {
  if (!inFit(old)) return false;
  const isPastCheckpoint = Number.isInteger(header.checkpoint_step) && old.global_step > header.checkpoint_step;
  if (isPastCheckpoint && old.checkpoint !== header.checkpoint) return true;
  return sameSeries(old, header) ? goesBack(header, old) : compare(old, header) > 0;
}

// `headers` are one folder's, oldest first. Gives {headers, abandoned} for each training that started from scratch.
// `abandoned` counts the evaluations that a resumed training went back behind, which are left out.
export function fits(headers) {
  const found = [{ headers: [], abandoned: 0 }];
  for (const header of headers) {
    let fit = found.at(-1);
    const isSeries = (old) => inFit(old) && sameSeries(old, header);
    const previous = inFit(header) && fit.headers.findLast(isSeries);
    if (previous) {
      const wentBack = goesBack(header, previous);
      const resumed = isDetailed(header) ? header.checkpoint : compare(header, fit.headers.find(isSeries)) > 0;
      if (wentBack && !resumed) {
        // A `validate()` of the untrained model belongs to the fit that follows it.
        const isUntrained = (old) =>
          !inFit(old) && old.global_step === 0 && !old.checkpoint && old.stage === header.stage;
        const start = fit.headers.findLastIndex((old) => !isUntrained(old)) + 1;
        found.push((fit = { headers: fit.headers.splice(start), abandoned: 0 }));
      } else if (wentBack || (header.checkpoint && header.checkpoint !== previous.checkpoint)) {
        const kept = fit.headers.filter((old) => !isAbandoned(old, header));
        fit.abandoned += fit.headers.length - kept.length;
        fit.headers = kept;
      }
    }
    fit.headers.push(header);
  }
  return found;
}
