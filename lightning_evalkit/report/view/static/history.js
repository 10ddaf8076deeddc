// One metric over the epochs of each run. A click picks an epoch.

import { chart } from "./chart.js";
import { score } from "./format.js";
import { inOrder, valueOf } from "./timeline.js";

const DOTTED_UP_TO = 30;

function extent(values, margin, least) {
  const [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const room = high - low > 1e-9 ? (high - low) * margin : least;
  return [low - room, high + room];
}

export function history({ tracks, metric }, set) {
  // The evaluations of one epoch lead up to its last, which lies on the epoch's number.
  const along = ({ number, repeat, siblings }) => number - 1 + (repeat + 1) / siblings.length;
  const at = (entry) => [along(entry.moment), valueOf(entry, metric)];
  const lines = tracks.map(({ run, style, history, entry }) => {
    const entries = history
      .filter((e) => Number.isFinite(at(e)[1]))
      .sort((a, b) => inOrder(a.moment, b.moment));
    const target = (e) => ({
      at: at(e),
      title: run,
      rows: [[e.moment.label, `${metric} ${score(at(e)[1])}`]],
      pick: () => set({ when: e.moment.label }),
    });
    const path = entries.map(at);
    const dots = path.length <= DOTTED_UP_TO ? path.map((point) => [...point, 2]) : [];
    return { style, path, dots, marker: entry && at(entry), targets: () => entries.map(target) };
  });
  const all = lines.flatMap((line) => line.path);
  if (all.length < 2) return null;
  const x = {
    range: extent(
      all.map((point) => point[0]),
      0.02,
      1,
    ),
    whole: true,
    most: 4,
  };
  const y = {
    range: extent(
      all.map((point) => point[1]),
      0.08,
      0.01,
    ),
    most: 4,
  };
  return chart({ label: `${metric} over time`, x, y, lines, width: 232, height: 150 });
}
