// The whole of a large confusion matrix as a small map. A click moves the detailed view there.

import { h } from "./dom.js";

const MOST_BINS = 100;
const SHADES = 5;

export function overview({ size, all }, frame, move) {
  const bins = Math.min(size, MOST_BINS);
  const bin = (index) => Math.floor((index * bins) / size);
  const sums = { right: new Float64Array(bins * bins), wrong: new Float64Array(bins * bins) };
  for (const { row, column, count } of all)
    sums[row === column ? "right" : "wrong"][bin(row) * bins + bin(column)] += count;

  const layer = (kind) => {
    const most = sums[kind].reduce((a, b) => Math.max(a, b));
    const shades = Array(SHADES).fill("");
    sums[kind].forEach((sum, at) => {
      if (sum)
        shades[Math.ceil(SHADES * Math.sqrt(sum / most)) - 1] += `M${at % bins} ${Math.floor(at / bins)}h1v1h-1z`;
    });
    return shades.map((d, shade) => h(`path.${kind}`, { d, opacity: ((shade + 1) / SHADES) ** 1.5 }));
  };

  function onclick(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const index = (offset, length) => Math.floor((offset / length) * size);
    move([index(event.clientY - box.top, box.height), index(event.clientX - box.left, box.width)]);
  }

  const scaled = (index) => (index * bins) / size;
  return h(
    "svg.overview",
    { viewBox: `0 0 ${bins} ${bins}`, role: "img", "aria-label": "Map of the whole matrix", onclick },
    layer("wrong"),
    layer("right"),
    frame &&
      h("rect", {
        x: scaled(frame.column),
        y: scaled(frame.row),
        width: scaled(frame.size),
        height: scaled(frame.size),
      }),
  );
}
