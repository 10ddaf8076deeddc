// The entry point inside TensorBoard: follows its theme, and asks its server for new records.

import { start } from "./app.js";
import { h } from "./dom.js";

const STYLES = ["base.css", "cards.css", "tables.css"];
const POLL_MS = 2000;
// Where a huge log folder makes listing slow, asking takes at most a tenth of the server's time.
const REST_FACTOR = 10;

function followTheme() {
  const outer = parent.document.body;
  const apply = () =>
    (document.documentElement.dataset.theme = outer.classList.contains("dark-mode") ? "dark" : "light");
  new MutationObserver(apply).observe(outer, { attributeFilter: ["class"] });
  apply();
}

async function load({ run, tag }) {
  const response = await fetch(`content?${new URLSearchParams({ run, tag })}`);
  if (!response.ok && response.status !== 422) throw new Error(response.statusText);
  // Text that is no JSON counts as a damaged record, not as a failed request.
  const text = await response.text();
  try {
    return JSON.parse(text);
  } catch {
    return {};
  }
}

export async function render() {
  document.documentElement.lang = "en";
  followTheme();
  await Promise.all(
    STYLES.map(
      (href) =>
        new Promise((loaded) => {
          const sheet = document.head.appendChild(h("link", { rel: "stylesheet", href }));
          sheet.onload = sheet.onerror = loaded;
        }),
    ),
  );
  const app = start(load, { sideBar: true });
  let known = null;

  async function poll() {
    const began = performance.now();
    // Behind another TensorBoard tab, the frame has no width.
    if (known === null || (!document.hidden && document.body.offsetWidth)) {
      try {
        const text = await (await fetch("index")).text();
        if (text !== known || app.needsRetry()) app.show(JSON.parse(text));
        known = text;
      } catch {
        app.goOffline();
      }
    }
    setTimeout(poll, Math.max(POLL_MS, REST_FACTOR * (performance.now() - began)));
  }
  poll();
}
