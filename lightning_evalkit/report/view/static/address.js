// Keeps the user's choices in the address, after its "#", so that a reload or a link shows the same view.

// Browsers refuse to change the address many times a second.
const PAUSE_MS = 100;

const isText = (value) => typeof value === "string";
const listOf = (isItem, length) => (value) =>
  Array.isArray(value) && value.every(isItem) && (length === undefined || value.length === length);
const isTrue = (value) => value === true;

// Text stands in the address as it is, and the rest as JSON. Other choices, such as a table's page, stay out of it.
const TEXTS = ["stage", "when", "metric", "className", "threshold", "unit", "focus"];
const OTHERS = {
  runs: listOf(isText),
  loaders: listOf((name) => name === null || isText(name)),
  cell: listOf(isText, 2),
  centre: listOf(Number.isInteger, 2),
  zoom: isTrue,
  overall: isTrue,
};
const isKeptAsText = (key) => TEXTS.includes(key) || key.startsWith("sort ");

function decoded(key, text) {
  if (isKeptAsText(key)) return text;
  try {
    const value = JSON.parse(text);
    return Object.hasOwn(OTHERS, key) && OTHERS[key](value) ? value : undefined;
  } catch {
    return undefined;
  }
}

function encoded(key, value) {
  if (isKeptAsText(key)) return isText(value) ? value : undefined;
  return Object.hasOwn(OTHERS, key) && OTHERS[key](value) ? JSON.stringify(value) : undefined;
}

// `owner` is the window whose address the user sees. The parts of it that lack `prefix` are someone else's.
export function address(owner, prefix) {
  const parts = () => owner.location.hash.slice(1).split("&").filter(Boolean);
  const escaped = (text) => encodeURIComponent(text.toWellFormed());
  let [waiting, pause] = [null, null];

  function read() {
    const ours = new URLSearchParams(
      parts()
        .filter((part) => part.startsWith(prefix))
        .join("&"),
    );
    const choices = [...ours].map(([key, text]) => [key.slice(prefix.length), text]);
    const values = choices.map(([key, text]) => [key, decoded(key, text)]);
    return Object.fromEntries(values.filter(([, value]) => value !== undefined));
  }

  function flush() {
    pause = waiting && setTimeout(flush, PAUSE_MS);
    if (!waiting) return;
    const ours = Object.entries(waiting)
      .map(([key, value]) => [key, encoded(key, value)])
      .filter(([, text]) => text !== undefined)
      .map(([key, text]) => `${prefix}${escaped(key)}=${escaped(text)}`);
    const url = new URL(owner.location.href);
    url.hash = [...parts().filter((part) => !(part.startsWith(prefix) && part.includes("="))), ...ours].join("&");
    waiting = null;
    owner.history.replaceState(owner.history.state, "", url);
  }

  return {
    read,
    write(state) {
      waiting = state;
      if (!pause) flush();
    },
    // The user can paste another address without a reload. TensorBoard changes it too, for each of its tabs.
    onChange(listener) {
      const oursIn = (url) =>
        new URL(url).hash
          .slice(1)
          .split("&")
          .filter((part) => part.startsWith(prefix));
      owner.addEventListener("hashchange", ({ oldURL, newURL }) => {
        if (String(oursIn(oldURL)) !== String(oursIn(newURL))) listener(read());
      });
    },
  };
}
