// The side bar: runs, stage, loader and epoch.

import { h } from "./dom.js";
import { history } from "./history.js";
import { checkbox, dropdown, hint, link, named, runName, search, segments } from "./widgets.js";

const FEW_RUNS = 8;
const FEW_STAGES = 3;

const field = (title, ...body) => h("div.field", {}, h("h2", {}, title), body);

export function controls({ choice, state, set }) {
  const { stages, stage, loaders, loader } = choice;
  const short = stages.length <= FEW_STAGES && stages.every((name) => name.length < 8);
  const loaderOptions = loaders.map((name) => [name, name ?? "(unnamed)"]);
  return [
    field("Runs", runs(choice, state, set)),
    h(
      "div.fields",
      {},
      stages.length > 0 &&
        field(
          "Stage",
          (short ? segments : dropdown)("Stage", named(stages), stage, (stage) => set({ stage })),
        ),
      loaders.some((name) => name !== null) &&
        field(
          "Loader",
          dropdown("Loader", loaderOptions, loader, (loader) => set({ loader })),
        ),
    ),
    choice.moments.length > 0 && epoch(choice, set),
    choice.moments.length > 1 &&
      choice.metrics.length > 0 &&
      field(
        "Best by",
        dropdown("Best by", named(choice.metrics), choice.metric, (metric) => set({ metric })),
        history(choice, set),
      ),
  ];
}

function runs({ allRuns, runs, tracks }, state, set) {
  const query = state.runQuery ?? "";
  const listed = allRuns.filter((run) => run.toLowerCase().includes(query.toLowerCase()));
  const row = (run) => {
    const style = tracks.find((track) => track.run === run)?.style ?? "--run: var(--rule)";
    const toggle = (on) => set({ runs: on ? [...runs, run] : runs.filter((other) => other !== run) });
    const only = link("only", () => set({ runs: [run] }));
    only.setAttribute("aria-label", `Only ${run}`);
    return h(
      "li",
      {},
      checkbox(runName({ run, style }), runs.includes(run), toggle),
      allRuns.length > 1 && only,
    );
  };
  return [
    allRuns.length > FEW_RUNS && search("Find a run", query, (runQuery) => set({ runQuery })),
    h("ul.runs", {}, listed.map(row)),
  ];
}

function epoch({ moments, when, tracks, metrics }, set) {
  const shown = tracks.filter((track) => track.entry).map((track) => track.entry.moment.label);
  const position = Math.max(
    moments.findLastIndex(({ label }) => shown.includes(label)),
    0,
  );
  const label = new Set(shown).size > 1 ? `each run's ${when}` : moments[position].label;
  const title = moments.every(({ unit }) => unit === "step") ? "Step" : "Epoch";
  if (moments.length === 1) return field(title, hint(label));
  const slider = h("input", {
    type: "range",
    max: moments.length - 1,
    value: position,
    "aria-label": title,
    "aria-valuetext": label,
    oninput: (event) => set({ when: moments[event.target.value].label }),
  });
  const shortcuts = metrics.length
    ? [
        ["best", "Best"],
        ["last", "Last"],
      ]
    : [["last", "Last"]];
  const buttons = segments(`Which ${title.toLowerCase()}`, shortcuts, when, (when) => set({ when }));
  return field(title, h("div.spread", {}, buttons, h("output", {}, label)), slider);
}
