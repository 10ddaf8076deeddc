// The side bar: stage, loader and epoch.

import { h } from "./dom.js";
import { history } from "./history.js";
import { dropdown, hint, loaderName, named, segments } from "./widgets.js";

const FEW_STAGES = 3;

const field = (title, ...body) => h("div.field", {}, h("h2", {}, title), body);

export function controls({ choice, state, set }) {
  const { rows, stages, stage, loaders, loader, metrics } = choice;
  if (!rows.length) return null;
  const short = stages.length <= FEW_STAGES && stages.every((name) => name.length < 8);
  const loaderOptions = loaders.map((name) => [name, loaderName(name)]);
  // Earlier choices stay behind this one, for the runs that lack it.
  const chooseLoader = (name) => set({ loaders: [...new Set([name, ...(state.loaders ?? [])])] });
  return [
    h(
      "div.fields",
      {},
      field(
        "Stage",
        (short ? segments : dropdown)("Stage", named(stages), stage, (stage) => set({ stage })),
      ),
      loaders.some((name) => name !== null) && field("Loader", dropdown("Loader", loaderOptions, loader, chooseLoader)),
    ),
    choice.moments.length > 0 && epoch(choice, set),
    metrics.length > 0 &&
      (rows.length > 1 || choice.moments.length > 1) &&
      field(
        "Best by",
        dropdown("Best by", named(metrics), choice.metric, (metric) => set({ metric })),
        history(choice, set),
      ),
  ];
}

function epoch({ moments, when, rows, tracks, metrics }, set) {
  const shown = tracks.filter((track) => track.entry).map((track) => track.entry.moment);
  const keys = new Set(shown.map((moment) => moment.key));
  const position = Math.max(
    moments.findLastIndex(({ key }) => keys.has(key)),
    0,
  );
  const labels = new Set(shown.map((moment) => moment.label));
  const isShortcut = ["best", "last"].includes(when);
  const label = labels.size === 1 ? shown[0].label : isShortcut ? `each run's ${when}` : when;
  const title = moments.some(({ key }) => key.startsWith("epoch ")) ? "Epoch" : "Evaluation";
  if (moments.length === 1 && when === "last" && rows.every((row) => row.history.length < 2)) {
    return field(title, hint(label));
  }
  const slider = h("input", {
    type: "range",
    max: moments.length - 1,
    value: position,
    "aria-label": title,
    "aria-valuetext": label,
    oninput: (event) => set({ when: moments[event.target.value].key }),
  });
  const shortcuts = [metrics.length > 0 && ["best", "Best"], ["last", "Last"]].filter(Boolean);
  const buttons = segments(`Which ${title.toLowerCase()}`, shortcuts, when, (when) => set({ when }));
  return field(title, h("div.spread", {}, buttons, h("output", {}, label)), moments.length > 1 && slider);
}
