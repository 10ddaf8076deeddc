// One metric over the epochs of each run. A click picks an evaluation.

import { chart } from "./chart.js";
import { h } from "./dom.js";
import { exports } from "./exports.js";
import { inFit } from "./fits.js";
import { score } from "./format.js";
import { inOrder, valueOf } from "./timeline.js";

const DOTTED_UP_TO = 30;

function axis(values, margin, least) {
  const [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const room = high - low > 1e-9 ? (high - low) * margin : least;
  return { range: [low - room, high + room], most: 4 };
}

export function history({ tracks, metric, stage }, set) {
  // Steps and epochs cannot share an axis.
  const unit = tracks.some(({ history }) => history.some((e) => e.moment.unit === "epoch")) ? "epoch" : "step";
  const at = (entry) => [entry.moment.unit === unit ? entry.moment.at : NaN, valueOf(entry, metric)];
  const lines = tracks.map(({ run, label, style, history, entry }) => {
    const entries = history.filter((e) => at(e).every(Number.isFinite)).sort(inOrder);
    const target = (e) => ({
      at: at(e),
      title: run,
      rows: [[e.moment.label, `${metric} ${score(at(e)[1])}`]],
      pick: () => set({ when: e.moment.key }),
    });
    // What was evaluated outside the fit can have other weights or data, so it stays off the line.
    const isOnLine = (e) => unit === "step" || inFit(e);
    const dotted = entries.filter((e) => entries.length <= DOTTED_UP_TO || !isOnLine(e));
    return {
      name: label,
      style,
      entries,
      path: entries.filter(isOnLine).map(at),
      dots: dotted.map((e) => [...at(e), isOnLine(e) ? 2 : 3]),
      marker: entry && at(entry),
      targets: () => entries.map(target),
    };
  });
  const points = lines.flatMap((line) => line.entries.map(at));
  if (points.length < 2) return null;
  const x = {
    ...axis(
      points.map(([x]) => x),
      0.02,
      1,
    ),
    whole: true,
    title: unit,
  };
  const y = axis(
    points.map(([, y]) => y),
    0.08,
    0.01,
  );
  const step = (e) => (inFit(e) ? e.step : (e.checkpoint_step ?? e.step));
  const row = (e) => [e.run, e.loader, e.moment.label, e.epoch, step(e), valueOf(e, metric)];
  const csv = () => [
    ["run", "loader", "evaluation", "epoch", "step", metric],
    ...tracks.flatMap(({ history }) => history.toSorted(inOrder).map(row)),
  ];
  return h(
    "figure",
    {},
    chart({ label: `${metric} over time`, x, y, lines, width: 232, height: 168 }),
    exports(`${stage} ${metric} over time`, { csv, picture: true }),
  );
}
