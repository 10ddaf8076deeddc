// What stays, and what starts afresh, when the user chooses something or new records arrive.

import { shownClass } from "./content.js";
import { isGoal } from "./stops.js";

// What was shown by default becomes a choice, so that new runs and epochs do not take it away from the reader.
export function withDefaults({ state, choice, panels, page }) {
  const shown = {
    ...(choice.rows.length > 0 && !page && { runs: choice.runs, stage: choice.stage }),
    ...(panels.length > 0 && { className: shownClass({ state, panels }) }),
  };
  return Object.keys(shown).every((key) => key in state) ? state : { ...shown, ...state };
}

export function withChanges({ state, panels }, changes) {
  const next = { ...state };
  if (panels.length > 0) next.className = shownClass({ state, panels });
  // A number that suits one class says nothing about the next, but a goal does.
  const classChanges = "className" in changes && changes.className !== next.className;
  if (classChanges && !isGoal(state.threshold)) delete next.threshold;
  // What was looked for in one run's tables would hide the rows of another's.
  if (["runs", "stage", "loaders"].some((key) => key in changes)) {
    for (const key of Object.keys(next)) if (/^(find|page) /.test(key) && !/^\w+ runs$/.test(key)) delete next[key];
    delete next.cell;
  }
  return { ...next, ...changes };
}

// Choosing a class also turns a large confusion matrix to it.
export const chooseClass = (set, className) => set({ className, focus: "class", centre: null });
