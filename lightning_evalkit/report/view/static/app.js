// Holds the user's choices, loads the records that they call for, and draws.

import { decode, shownClass } from "./content.js";
import { controls } from "./controls.js";
import { h } from "./dom.js";
import { select, timeline } from "./timeline.js";
import { mainView, section } from "./view.js";
import { look } from "./widgets.js";

const SELECTING = ["runs", "stage", "loader", "when", "metric"];
const CACHED = 12;
const DAMAGED = { problem: "This evaluation's record is damaged. Evaluate again to replace it." };
const FAILED = { problem: "This evaluation did not load. Trying again.", failed: true };

// `load(entry)` gives a record's content, or {problem}, and rejects if it is worth another try.
export function start(load, { sideBar }) {
  const main = mainView();
  const aside = h("aside", { "aria-label": "What to show" });
  const drawControls = section(aside, controls);
  document.body.append(h("div.app", {}, sideBar && aside, main.node));

  const [cache, slots] = [new Map(), new Map()];
  let entries = [];
  let view = {
    state: {},
    set,
    tracks: [],
    panels: [],
    unreadable: [],
    offline: false,
    choice: select([], {}),
  };
  let loading = false;

  function draw(changes) {
    view = { ...view, ...changes };
    if (sideBar) drawControls(view);
    main.draw(view);
  }

  function set(changes) {
    // The weakest class differs between epochs: stay with the one on show.
    const kept = "when" in changes && view.panels.length > 0 && { className: shownClass(view) };
    view = { ...view, state: { ...view.state, ...kept, ...changes } };
    if (SELECTING.some((key) => key in changes)) reselect();
    else draw();
  }

  async function read(entry) {
    const key = JSON.stringify([entry.run, entry.tag]);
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
  async function reselect() {
    const choice = select(entries, view.state);
    draw({ choice: { ...choice, tracks: styled(choice.tracks) } });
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

  return {
    show(headers) {
      entries = timeline(headers.filter((header) => !header.problem));
      view = { ...view, offline: false, unreadable: headers.filter((header) => header.problem) };
      reselect();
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
