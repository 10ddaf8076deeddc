// The one tooltip of the page, with a ring on the point that it describes.

import { h } from "./dom.js";

const GAP = 14;
const layer = h("div", { "aria-hidden": true });

export function showTip(x, y, title, rows) {
  const lines = rows.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]);
  const box = h("div.tooltip", {}, h("strong", {}, title), h("dl", {}, lines));
  layer.replaceChildren(h("div.ring", { style: `left: ${x}px; top: ${y}px` }), box);
  document.body.append(layer);
  const beside = (at, size, room) => Math.max(0, at + GAP + size > room ? at - GAP - size : at + GAP);
  box.style.left = `${beside(x, box.offsetWidth, document.documentElement.clientWidth)}px`;
  box.style.top = `${beside(y, box.offsetHeight, innerHeight)}px`;
}

export const hideTip = () => layer.remove();

addEventListener("scroll", hideTip, true);
addEventListener("keydown", hideTip);
