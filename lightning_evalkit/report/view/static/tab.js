// The entry point inside TensorBoard: follows its theme, and asks its server for new records.

import { address } from "./address.js";
import { start } from "./app.js";
import { h } from "./dom.js";

const STYLES = ["base.css", "cards.css", "print.css", "tables.css"];
const POLL_MS = 2000;
// Where a huge log folder makes listing slow, asking takes at most a tenth of the server's time.
const REST_FACTOR = 10;
// TensorBoard sets these parts of its address aside for the plugin.
const ADDRESS_PREFIX = "p.evalkit.";

function followTheme() {
  const outer = parent.document.body;
  const apply = () =>
    (document.documentElement.dataset.theme = outer.classList.contains("dark-mode") ? "dark" : "light");
  new MutationObserver(apply).observe(outer, { attributeFilter: ["class"] });
  apply();
}

async function load({ folder, tag }) {
  const response = await fetch(`content?${new URLSearchParams({ run: folder, tag })}`);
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
  const app = start(load, { address: address(parent, ADDRESS_PREFIX) });
  let known = "";

  async function poll() {
    const began = performance.now();
    // Behind another TensorBoard tab, the frame has no width.
    if (!known || (!document.hidden && document.body.offsetWidth)) {
      try {
        const response = await fetch(`index?version=${app.needsRetry() ? "" : known}`);
        const { version, headers, logged } = await response.json();
        if (headers) app.show(headers, logged);
        known = version;
      } catch {
        app.goOffline();
      }
    }
    setTimeout(poll, Math.max(POLL_MS, REST_FACTOR * (performance.now() - began)));
  }
  poll();
}
