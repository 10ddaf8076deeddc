// A line chart. The pointer finds the nearest point of any line, describes it, and can pick it.

import { h } from "./dom.js";
import { hideTip, showTip } from "./tooltip.js";

const REACH = 40;
const drawable = ([x, y]) => Number.isFinite(x) && Number.isFinite(y);

function ticks([low, high], { most = 5, whole = false }) {
  const rough = Math.max((high - low) / most, whole ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999) * power;
  const first = Math.ceil(low / step - 1e-6);
  const count = Math.floor(high / step + 1e-6) - first + 1;
  return Array.from({ length: count }, (_, index) => Number(((first + index) * step).toPrecision(10)));
}

// An axis is {title, range}. A line is {path: [[x, y]], style, kind, dots: [[x, y, radius]], marker: [x, y],
// targets: () => [{at: [x, y], title, rows, pick}]}, and can have a `name` for the legend of a saved picture.
export function chart({ label, x, y, lines, guide, width = 320, height = 280 }) {
  const [left, right, top, bottom] = [y.title ? 46 : 38, width - 12, 10, height - (x.title ? 38 : 20)];
  const scale =
    ([low, high], from, to) =>
    (value) =>
      from + ((value - low) / (high - low)) * (to - from);
  const [sx, sy] = [scale(x.range, left, right), scale(y.range, bottom, top)];
  const inside = ([a, b]) => sx(a) > left - 1 && sx(a) < right + 1 && sy(b) > top - 1 && sy(b) < bottom + 1;
  const trace = (path) =>
    path
      .filter(drawable)
      .map(([a, b], i) => `${i ? "L" : "M"}${sx(a).toFixed(1)} ${sy(b).toFixed(1)}`)
      .join("");
  const circle = (kind, at, r, style) => inside(at) && h(`circle.${kind}`, { cx: sx(at[0]), cy: sy(at[1]), r, style });

  function nearest(event) {
    const screen = event.currentTarget.getScreenCTM();
    const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(screen.inverse());
    let [found, least] = [null, REACH];
    for (const line of lines) {
      for (const target of line.targets().filter(({ at }) => inside(at))) {
        // Where lines overlap, the faint ones yield.
        const distance = Math.hypot(sx(target.at[0]) - pointer.x, sy(target.at[1]) - pointer.y);
        const handicap = line.kind === "faint" ? 5 : 0;
        if (distance + handicap < least) [found, least] = [target, distance + handicap];
      }
    }
    return found && { ...found, spot: new DOMPoint(sx(found.at[0]), sy(found.at[1])).matrixTransform(screen) };
  }

  function onpointermove(event) {
    const target = nearest(event);
    event.currentTarget.style.cursor = target?.pick ? "pointer" : "";
    if (target) showTip(target.spot.x, target.spot.y, target.title, target.rows);
    else hideTip();
  }

  const onclick = (event) => nearest(event)?.pick?.();
  const clip = { x: left - 2, y: top - 2, width: right - left + 4, height: bottom - top + 4 };
  const frame = { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label };
  return h(
    "svg.chart",
    { ...frame, onpointermove, onclick, onpointerleave: hideTip },
    h(
      "g",
      {},
      ticks(x.range, x).map((tick) => [
        h("path.grid", { d: `M${sx(tick)} ${top}V${bottom}` }),
        h("text", { x: sx(tick), y: bottom + 15, "text-anchor": "middle" }, tick),
      ]),
    ),
    h(
      "g",
      {},
      ticks(y.range, y).map((tick) => [
        h("path.grid", { d: `M${left} ${sy(tick)}H${right}` }),
        h("text", { x: left - 6, y: sy(tick) + 3.5, "text-anchor": "end" }, tick),
      ]),
    ),
    x.title && h("text.axis", { x: (left + right) / 2, y: height - 4 }, x.title),
    y.title && h("text.axis", { transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)` }, y.title),
    h(
      "svg",
      { ...clip, viewBox: Object.values(clip).join(" ") },
      guide && h("path.guide", { d: trace(guide) }),
      lines.map(({ path, style, kind, name }) =>
        h(kind ? `path.line.${kind}` : "path.line", { d: trace(path), style, "data-name": name || null }),
      ),
    ),
    lines.map(({ dots = [], style }) => dots.map((dot) => circle("dot", dot, dot[2], style))),
    lines.map(({ marker, style }) => marker && circle("marker", marker, 5, style)),
  );
}
