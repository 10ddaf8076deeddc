// Shortens long run names to the parts in which they differ.

const LONG = 32;
// A part keeps the sign after it. The minus of "1e-3" and of "=-1" ends no part.
const PARTS = /(?<=[/_,\s]|(?<!\de|=)-)/;

function differingParts(parts, peers) {
  const differs = (index) => index < parts.length && peers.some((other) => other[index] !== parts[index]);
  // A bare number, as in "lr_0.1", needs the word before it.
  const isKept = (index) => differs(index) || (differs(index + 1) && /^\d/.test(parts[index + 1]));
  const text = parts.map((part, index) => (isKept(index) ? part : "…")).join("");
  return text.replace(/[/_,\s-]?…+/g, "…");
}

// A map from each name to its short form. No two names get the same.
export function shortNames(names) {
  const split = names.map((name) => name.split(PARTS));
  // The names of one sweep have the same parts in the same places.
  const sweeps = Map.groupBy(split, (parts) => parts.length);
  const short = names.map((name, index) => {
    const peers = sweeps.get(split[index].length);
    return name.length > LONG && peers.length > 1 ? differingParts(split[index], peers) : name;
  });
  const counts = Map.groupBy(short, (text) => text);
  return new Map(names.map((name, index) => [name, counts.get(short[index]).length > 1 ? name : short[index]]));
}
