// Lays out the sections, and redraws those whose inputs changed.

import { calibration } from "./calibration.js";
import { classes, entities } from "./classes.js";
import { confusion, isLarge } from "./confusion.js";
import { curves } from "./curves.js";
import { decisions } from "./decisions.js";
import { h, morph } from "./dom.js";
import { heading, notices } from "./heading.js";
import { findings, headline } from "./headline.js";
import { mistakes } from "./mistakes.js";
import { runs } from "./runs.js";
import { conditions, slices } from "./slices.js";

const WITHOUT_CARD = ["notices", "heading", "headline"];
const ALWAYS = { notices, runs, heading };
const OF_PANELS = {
  headline,
  conditions,
  findings,
  entities,
  curves,
  confusion,
  mistakes,
  classes,
  slices,
  calibration,
  decisions,
};

// Returns a function that draws `render(view)` into `node`, unless nothing that it read last time has changed.
export function section(node, render) {
  let reads = null;
  return (view) => {
    if (reads?.every(([current, value]) => current(view) === value)) return;
    const seen = (reads = []);
    const watch = (object, path) =>
      new Proxy(object, {
        get(_, key) {
          if (object === view && key === "state") return watch(view.state, (next) => next.state);
          seen.push([(next) => path(next)[key], object[key]]);
          return object[key];
        },
      });
    let body;
    try {
      body = render(watch(view, (next) => next));
    } catch (error) {
      console.error(error);
      body = h("p.problem", { role: "alert" }, "This part cannot be shown: a record on show is damaged.");
    }
    morph(node, [...h("div", {}, body).childNodes]);
  };
}

export function mainView() {
  const node = h("main");
  const mount = (name, render) => {
    const kind = WITHOUT_CARD.includes(name) ? "section" : "section.card";
    return section(node.appendChild(h(kind, { id: name })), render);
  };
  const sections = [
    ...Object.entries(ALWAYS).map(([name, render]) => mount(name, render)),
    ...Object.entries(OF_PANELS).map(([name, render]) => mount(name, (view) => view.panels.length > 0 && render(view))),
  ];
  function draw(view) {
    node.classList.toggle("wide", view.panels.length > 1 || view.panels.some(isLarge));
    sections.forEach((redraw) => redraw(view));
  }
  return { node, draw };
}
