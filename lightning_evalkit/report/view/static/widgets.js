// Small parts that the sections share.

import { h } from "./dom.js";

const COLOURS = 6;
const DASHES = ["none", "7 3", "2 3", "9 3 2 3", "4 5", "12 3"];

// Neighbours differ in dashes as well as in colour, and no two of the first 36 runs have both in common.
export function look(slot) {
  const dash = (slot + Math.floor(slot / COLOURS)) % DASHES.length;
  return `--run: var(--run-${slot % COLOURS}); --dash: ${DASHES[dash]}`;
}

export const swatch = (style) =>
  h("svg.swatch", { viewBox: "0 0 22 8", style, "aria-hidden": true }, h("path.line", { d: "M0 4H22" }));

export const runName = ({ run, label, style }) =>
  h("span.run", { title: run }, swatch(style), h("span.name", {}, h("bdi", {}, label)));

export const loaderName = (name) => name ?? "(unnamed)";

export const hint = (...text) => h("p.hint", {}, text);

export const card = (title, tools, ...body) => [
  h("header", {}, h("h2", {}, title), h("div.tools", {}, tools)),
  ...body,
];

// One column for each run that `render` gives something for; null if there is none.
export function columns(panels, render) {
  const filled = panels.map((panel) => [panel, render(panel)]).filter(([, body]) => body);
  const column = ([panel, body]) =>
    h("div.column", { "data-run": panel.run }, panels.length > 1 && h("h3", {}, runName(panel)), body);
  return filled.length ? h("div.columns", {}, filled.map(column)) : null;
}

// A card with a column for each run, unless there is nothing to show.
export function tableCard(title, remark, { panels }, render) {
  const body = columns(panels, render);
  return body && card(title, remark && hint(remark), body);
}

// `options` are pairs of a value and its text.
export function segments(label, options, chosen, choose) {
  const button = ([value, text]) =>
    h("button", { "aria-pressed": value === chosen, onclick: () => choose(value) }, text);
  return h("div.segments", { role: "group", "aria-label": label }, options.map(button));
}

export function dropdown(label, options, chosen, choose) {
  const index = options.findIndex(([value]) => value === chosen);
  const onchange = (event) => choose(options[event.target.selectedIndex][0]);
  const items = options.map(([, text], value) => h("option", { value }, text));
  return h("select", { "aria-label": label, value: index, onchange }, items);
}

export const named = (names) => names.map((name) => [name, name]);

export const checkbox = (text, checked, change) =>
  h("label.check", {}, h("input", { type: "checkbox", checked, onchange: (e) => change(e.target.checked) }), text);

export const search = (label, value, change) =>
  h("input", {
    type: "search",
    "aria-label": label,
    placeholder: label,
    value,
    oninput: (e) => change(e.target.value),
  });

export const link = (text, onclick, current) =>
  h("button.link", { title: text, onclick, "aria-current": current || null }, text);
