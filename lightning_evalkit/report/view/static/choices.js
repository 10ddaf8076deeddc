// What stays, and what starts afresh, when the user chooses something or new records arrive.

import { shownClass } from "./content.js";
import { isGoal } from "./stops.js";

// What was shown by default becomes a choice, so that new runs and epochs do not take it away from the reader.
export function withDefaults({ state, choice, panels, page }) {
  const shown = choice.rows.length > 0 && !page && { runs: choice.runs, stage: choice.stage };
  const next = { ...shown, ...state };
  // The runs on show may lack the class that was chosen.
  return panels.length > 0 ? withClass(next, shownClass({ state, panels })) : next;
}

// A number that suits one class says nothing about the next, but a goal does.
function withClass(state, className) {
  const keepsThreshold = (state.className ?? className) === className || isGoal(state.threshold);
  return { ...state, className, ...(!keepsThreshold && { threshold: null }) };
}

export function withChanges({ state }, changes) {
  const next = "className" in changes ? withClass(state, changes.className) : { ...state };
  // What was looked for in one run's tables would hide the rows of another's.
  if (["runs", "stage", "loaders"].some((key) => key in changes)) {
    for (const key of Object.keys(next)) if (/^(find|page) /.test(key) && !/^\w+ runs$/.test(key)) delete next[key];
    delete next.cell;
  }
  return { ...next, ...changes };
}

// Choosing a class also turns a large confusion matrix to it.
export const chooseClass = (set, className) => set({ className, focus: "class", centre: null });
