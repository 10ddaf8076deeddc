// Holds the user's choices, loads the records that they call for, and draws.

import { withChanges, withDefaults } from "./choices.js";
import { decode } from "./content.js";
import { controls } from "./controls.js";
import { h } from "./dom.js";
import { select } from "./selection.js";
import { timeline } from "./timeline.js";
import { mainView, section } from "./view.js";
import { look } from "./widgets.js";

const SELECTING = ["runs", "stage", "loaders", "when", "metric"];
const CACHED = 12;
const DAMAGED = { problem: "This evaluation's record is damaged. Evaluate again to replace it." };
const FAILED = { problem: "This evaluation did not load. Trying again.", failed: true };

// `load(entry)` gives a record's content, or {problem}, and rejects if it is worth another try.
// `page` is the {title, saved} of a saved page, which has no side bar.
export function start(load, { address, page }) {
  const main = mainView();
  const aside = h("aside", { "aria-label": "What to show" });
  const drawControls = section(aside, controls);
  document.body.append(h("div.app", {}, !page && aside, main.node));

  const [cache, slots] = [new Map(), new Map()];
  let runs = [];
  let view = {
    state: address.read(),
    set,
    page,
    tracks: [],
    panels: [],
    unreadable: [],
    offline: false,
    printing: false,
    choice: select([], {}),
  };
  let loading = false;

  function draw(changes) {
    view = { ...view, ...changes };
    view.state = withDefaults(view);
    if (!page) drawControls(view);
    main.draw(view);
  }

  function set(changes) {
    view = { ...view, state: withChanges(view, changes) };
    address.write(view.state);
    if (SELECTING.some((key) => key in changes)) reselect();
    else draw();
  }

  async function read(entry) {
    const key = JSON.stringify([entry.folder, entry.tag]);
    const found = cache.get(key) ?? parsed(await load(entry));
    cache.delete(key);
    cache.set(key, found);
    if (cache.size > Math.max(CACHED, view.choice.runs.length)) cache.delete(cache.keys().next().value);
    return found;
  }

  // A run keeps its colour for as long as it is ticked, but one alone gets the first.
  function styled(tracks) {
    if (tracks.length === 1) slots.clear();
    for (const run of slots.keys()) if (!tracks.some((track) => track.run === run)) slots.delete(run);
    for (const { run } of tracks.filter((track) => !slots.has(track.run))) {
      slots.set(
        run,
        [...tracks.keys()].find((slot) => ![...slots.values()].includes(slot)),
      );
    }
    return tracks.map((track) => ({ ...track, style: look(slots.get(track.run)) }));
  }

  // The controls follow at once. One load runs at a time, so dragging over 200 epochs skips those in between.
  async function reselect(changes) {
    const choice = select(runs, view.state);
    draw({ ...changes, choice: { ...choice, tracks: styled(choice.tracks) } });
    if (loading) return;
    loading = true;
    main.node.setAttribute("aria-busy", true);
    const fill = async (track) => ({
      ...track,
      ...(track.entry && (await read(track.entry).catch(() => FAILED))),
    });
    for (let loaded; loaded !== view.choice;) {
      loaded = view.choice;
      const tracks = await Promise.all(loaded.tracks.map(fill));
      draw({ tracks, panels: tracks.filter((track) => track.content) });
    }
    loading = false;
    main.node.setAttribute("aria-busy", false);
  }

  address.onChange((state) => {
    view = { ...view, state };
    reselect({ tracks: [], panels: [] });
  });
  addEventListener("beforeprint", () => draw({ printing: true }));
  addEventListener("afterprint", () => draw({ printing: false }));

  return {
    // `logged` holds the hyperparameters that TensorBoard knows, by folder.
    show(headers, logged = {}) {
      runs = timeline(
        headers.filter((header) => !header.problem),
        new Map(Object.entries(logged)),
      );
      reselect({ offline: false, unreadable: headers.filter((header) => header.problem) });
    },
    needsRetry: () => view.offline || view.tracks.some((track) => track.failed),
    goOffline: () => draw({ offline: true }),
  };
}

function parsed(stored) {
  try {
    return stored.problem ? { problem: String(stored.problem) } : { content: decode(stored) };
  } catch {
    return DAMAGED;
  }
}
