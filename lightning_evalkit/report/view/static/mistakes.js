// The most confident mistakes: a gallery if their inputs were kept, and otherwise a table.

import { h } from "./dom.js";
import { exports } from "./exports.js";
import { amount, counted, numeric, score } from "./format.js";
import { plainRows } from "./rows.js";
import { numberColumn, table, textColumn } from "./table.js";
import { card, columns, hint } from "./widgets.js";

const AT_FIRST = 10;
// How a PNG file begins in base64.
const PNG = "iVBOR";
const COLUMNS = [
  ...["id", "true", "predicted"].map((name) => textColumn(name, (row) => row[name])),
  ...["confidence", "margin"].map((name) => numberColumn(name, (row) => numeric(row[name]), score)),
];

// What a cell of the confusion matrix does when it is clicked: it shows its mistakes, or all of them again.
export function cellFilter({ state, set }, { mistakes }) {
  if (!mistakes.length) return null;
  return (trueName, predictedName, text) => {
    const isChosen = state.cell?.[0] === trueName && state.cell?.[1] === predictedName;
    function onclick() {
      set({ cell: isChosen ? null : [trueName, predictedName] });
      if (!isChosen) document.getElementById("mistakes").scrollIntoView({ block: "nearest", behavior: "smooth" });
    }
    return h("button.cell", { onclick, "aria-pressed": isChosen, "aria-description": "Show these mistakes" }, text);
  };
}

export function mistakes(view) {
  const { panels, state, set } = view;
  const body = columns(panels, ({ content }) => content.mistakes.length > 0 && ofRun(view, content));
  if (!body) return null;
  const clear = h("button", { onclick: () => set({ cell: null }) }, "Show all classes");
  const tools = state.cell
    ? h("div.segments", {}, clear)
    : hint("Lowest margin first. Click a cell of the matrix to filter.");
  return card("Most confident mistakes", tools, body);
}

function ofRun(view, content) {
  const { cell, threshold } = view.state;
  const all = content.mistakes;
  const shown = cell ? all.filter((one) => one.true === cell[0] && one.predicted === cell[1]) : all;
  const hasInputs = all.some((one) => one.image || one.text);
  const remarks = [
    cell &&
      `True ${cell[0]}, predicted ${cell[1]}: ${amount(shown.length)} of the ${counted(all.length, "listed mistake")}.`,
    threshold && content.threshold !== null && "These are the mistakes at the report's own threshold.",
  ].filter(Boolean);
  return [
    remarks.length > 0 && hint(remarks.join(" ")),
    shown.length > 0 &&
      (hasInputs ? gallery(view, shown, all) : table(view, "mistakes", COLUMNS, shown, { whole: all })),
  ];
}

function gallery(view, shown, all) {
  const isWhole = view.printing || view.state.allMistakes || shown.length <= AT_FIRST;
  const more = h("button", { onclick: () => view.set({ allMistakes: true }) }, `Show all ${amount(shown.length)}`);
  const withText = all.some((one) => one.text) ? [textColumn("text", (one) => one.text ?? "")] : [];
  const csv = () => plainRows(all, [...COLUMNS, ...withText]);
  const kind = all.some((one) => one.image) ? "ul.gallery" : "ul.gallery.texts";
  return [
    h(kind, { "aria-label": "mistakes" }, (isWhole ? shown : shown.slice(0, AT_FIRST)).map(item)),
    h("div.spread", {}, h("div", {}, !isWhole && h("div.segments", {}, more)), exports("mistakes", { csv })),
  ];
}

function item({ id, image, text, confidence, margin, ...names }) {
  const src = image && `data:image/${image.startsWith(PNG) ? "png" : "jpeg"};base64,${image}`;
  const fact = (title, value) => h("div", {}, h("dt", {}, title), h("dd", { "data-name": title }, value));
  return h(
    "li",
    {},
    image && h("img", { src, alt: `Sample ${id}`, class: image.startsWith(PNG) ? "crisp" : null }),
    text && h("blockquote", { dir: "auto" }, text),
    h(
      "dl",
      {},
      fact("true", names.true),
      fact("predicted", names.predicted),
      fact("confidence", score(numeric(confidence))),
      fact("margin", score(numeric(margin))),
      fact("id", id),
    ),
  );
}
