// A chart or a confusion matrix as an SVG that stands alone: with its title, its legend and plain colours.

import { h } from "./dom.js";

const FONT = "Roboto, Arial, Helvetica, sans-serif";
const [MARGIN, LINE, PNG_SCALE] = [12, 16, 4];
const COLOURS = ["fill", "stroke"];
const STYLES = ["stroke-width", "stroke-dasharray", "stroke-linejoin", "opacity", "font-size", "text-anchor"];

const context = () => h("canvas", { width: 1, height: 1 }).getContext("2d");

function textWidth(text, size) {
  return Object.assign(context(), { font: `${size}px ${FONT}` }).measureText(text).width;
}

// Drawing programs know neither variables nor mixed colours, so a colour is painted and read back.
function plainColour(colour) {
  if (colour === "none" || colour.startsWith("rgb(")) return colour;
  const pixel = Object.assign(context(), { fillStyle: colour });
  pixel.fillRect(0, 0, 1, 1);
  return `rgb(${pixel.getImageData(0, 0, 1, 1).data.slice(0, 3).join(", ")})`;
}

function styledCopy(node) {
  if (node.nodeType === Node.TEXT_NODE) return node.cloneNode();
  const [copy, style] = [node.cloneNode(), getComputedStyle(node)];
  for (const name of ["class", "style", "role", "data-name"]) copy.removeAttribute(name);
  for (const name of COLOURS) copy.setAttribute(name, plainColour(style[name]));
  for (const name of STYLES) copy.setAttribute(name, style.getPropertyValue(name).replaceAll("px", ""));
  copy.append(...[...node.childNodes].map(styledCopy));
  return copy;
}

function chartPicture(svg) {
  // The map of a matrix has one unit for each cell.
  const { width, height } = svg.matches(".chart") ? svg.viewBox.baseVal : svg.getBoundingClientRect();
  const copy = styledCopy(svg);
  for (const [name, value] of Object.entries({ width, height })) copy.setAttribute(name, value);
  const named = [...svg.querySelectorAll("[data-name]")];
  const legend = named.map((line, index) => {
    const y = height + LINE * (index + 1);
    const sample = styledCopy(line);
    sample.setAttribute("d", `M0 ${y - 4}h24`);
    return [sample, h("text", { x: 30, y }, line.dataset.name)];
  });
  const widths = named.map((line) => 30 + textWidth(line.dataset.name, 11));
  return { body: [copy, legend], width: Math.max(width, ...widths), height: height + LINE * named.length };
}

function matrixPicture(table) {
  const [[, ...columns], ...rows] = [...table.rows].map((row) => [...row.cells]);
  const widest = (cells) => Math.max(...cells.map((cell) => textWidth(cell.textContent, 11)));
  const size = Math.max(widest(rows.flatMap((row) => row.slice(1))) + 12, 34);
  const isTurned = widest(columns) > size - 2;
  const [left, top] = [widest(rows.map(([name]) => name)) + 26, isTurned ? widest(columns) + 26 : 34];
  const middle = (start, index) => start + size * (index + 0.5);
  const text = (x, y, content, { anchor = "middle", turn = 0, fill } = {}) =>
    h("text", { transform: `translate(${x} ${y}) rotate(${turn})`, dy: 4, "text-anchor": anchor, fill }, content);
  const cell = (node, row, column) => {
    const { backgroundColor, color } = getComputedStyle(node);
    const box = { x: left + size * column + 1, y: top + size * row + 1, width: size - 2, height: size - 2, rx: 3 };
    return [
      !node.matches(".others") && h("rect", { ...box, fill: plainColour(backgroundColor) }),
      text(middle(left, column), middle(top, row), node.textContent, { fill: plainColour(color) }),
    ];
  };
  const head = isTurned ? { anchor: "start", turn: -90 } : {};
  const body = [
    text(left + (size * columns.length) / 2, 6, "predicted"),
    text(6, top + (size * rows.length) / 2, "true", { turn: -90 }),
    columns.map((name, index) => text(middle(left, index), top - 8, name.textContent, head)),
    rows.map(([name, ...cells], row) => [
      text(left - 6, middle(top, row), name.textContent, { anchor: "end" }),
      cells.map((node, column) => cell(node, row, column)),
    ]),
  ];
  return { body, width: left + size * columns.length, height: top + size * rows.length };
}

// Gives {source, width, height}.
export function pictureOf(figure, title) {
  const table = figure.querySelector(".matrix");
  const picture = table ? matrixPicture(table) : chartPicture(figure.querySelector(".chart, .overview"));
  const width = Math.ceil(Math.max(picture.width, textWidth(title, 13)) + 2 * MARGIN);
  const height = Math.ceil(picture.height + LINE + 3 * MARGIN);
  const { backgroundColor, color } = getComputedStyle(figure.closest(".card, aside"));
  const frame = { viewBox: `0 0 ${width} ${height}`, width, height, "font-family": FONT, "font-size": 11 };
  const svg = h(
    "svg",
    { ...frame, fill: plainColour(color) },
    h("rect", { width, height, fill: plainColour(backgroundColor) }),
    h("text", { x: MARGIN, y: MARGIN + 11, "font-size": 13 }, title),
    h("g", { transform: `translate(${MARGIN} ${LINE + 2 * MARGIN})` }, picture.body),
  );
  // A name can hold control characters, which XML cannot.
  const source = new XMLSerializer()
    .serializeToString(svg)
    .toWellFormed()
    .replace(/[\0-\x1f\ufffe\uffff]/g, " ");
  return { source, width, height };
}

export async function toPng({ source, width, height }) {
  const image = h("img", { src: `data:image/svg+xml;charset=utf-8,${encodeURIComponent(source)}` });
  await image.decode();
  const canvas = h("canvas", { width: width * PNG_SCALE, height: height * PNG_SCALE });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return new Promise((done) => canvas.toBlob(done));
}
