// The buttons that save a chart as SVG or PNG, and a table or a curve as CSV.

import { h } from "./dom.js";
import { pictureOf, toPng } from "./picture.js";

// As in the package's other CSV files: a spreadsheet would run such text, unless it is a number.
const FORMULA = /^[\s']*[=+\-@＝＋－＠]./s;
const NUMBER = /^[+-]?[0-9]+(\.[0-9]+)?$/;
// Without it, Excel reads the file as Latin-1.
const BYTE_ORDER_MARK = "\ufeff";

function csvCell(value) {
  if (typeof value !== "string") return Number.isNaN(value) ? "" : String(value ?? "");
  const text = FORMULA.test(value) && !NUMBER.test(value) ? `'${value}` : value;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function csvFile(rows) {
  const text = rows.map((row) => `${row.map(csvCell).join(",")}\r\n`).join("");
  return new Blob([/[^\0-\x7f]/.test(text) ? BYTE_ORDER_MARK : "", text], { type: "text/csv" });
}

function save(name, extension, blob) {
  const stem = name
    .replace(/[^\p{L}\p{N}=.]+/gu, "-")
    .replace(/^[-.]+|[-.]+$/g, "")
    .slice(-100);
  const href = URL.createObjectURL(blob);
  h("a", { href, download: `${stem}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// `csv()` gives the rows, the titles first. With `picture`, the buttons belong into the chart's figure.
export function exports(title, { csv, picture = false }) {
  const button = (format, file) => {
    async function onclick({ currentTarget: source }) {
      const run = source.closest("[data-run]")?.dataset.run;
      const fullTitle = run ? `${run}: ${title}` : title;
      save(fullTitle, format.toLowerCase(), await file(() => pictureOf(source.closest("figure"), fullTitle)));
    }
    return h("button", { onclick, "aria-label": `Save ${title} as ${format}` }, format);
  };
  return h(
    "div.exports",
    {},
    picture && button("SVG", (draw) => new Blob([draw().source], { type: "image/svg+xml" })),
    picture && button("PNG", (draw) => toPng(draw())),
    csv && button("CSV", () => csvFile(csv())),
  );
}
