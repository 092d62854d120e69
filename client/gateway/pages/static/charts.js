// The four charts of the last few minutes.

import { shape, tag } from "./dom.js";
import { latency, number, percent } from "./format.js";

const COLOURS = 6;
const CHARTS = {
  rows: { title: "Rows a second", show: number, least: 1 },
  latency: { title: "Mean latency", show: latency, least: 0.001, empty: "No requests lately." },
  depth: { title: "Queue depth", show: number, least: 1 },
  busy: { title: "Devices busy", show: percent, least: 1 },
};

export function charts(status) {
  const ages = Object.values(status.charts.depth).map((points) => points[0][0]);
  const span = Math.min(Math.max(Math.ceil(Math.max(0, ...ages) / 60), 1) * 60, status.span_s);
  // A model has one colour in both of its charts.
  const models = [...new Set(Object.keys({ ...status.charts.rows, ...status.charts.latency }))].sort();
  return Object.entries(CHARTS).map(([id, kind]) => {
    const lines = Object.entries(status.charts[id]).sort();
    const colour = (name, at) => (id === "rows" || id === "latency" ? models.indexOf(name) : at) % COLOURS;
    const series = lines.map(([name, points], at) => ({ name, points, colour: `series-${colour(name, at)}` }));
    return chart(id, kind, series, span, 2.5 * status.sample_every_s);
  });
}

function chart(id, { title, show, least, empty = "Nothing to show yet." }, series, span, gap) {
  const top = roundedUp(Math.max(least, ...series.flatMap(({ points }) => points.map(([, value]) => value))));
  // A line is broken where samples are missing, and a sample that stands alone is a dot.
  const step = ([age, value], at, points) => {
    const place = `${(100 - (100 * age) / span).toFixed(2)} ${(100 - (100 * value) / top).toFixed(2)}`;
    return at && points[at - 1][0] - age <= gap ? `L${place}` : `M${place}h0`;
  };
  const key = ({ name, points, colour }) => {
    const [age, value] = points.at(-1);
    return tag("span", { class: colour, "data-key": name }, tag("span", {}, name), age <= gap && tag("b", {}, show(value)));
  };
  return tag(
    "figure",
    { id: `chart-${id}` },
    tag("figcaption", {}, title),
    tag("small", { class: "quiet" }, series.length ? show(top) : "\u00a0"),
    shape(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title },
      ...[0, 50, 100].map((y) => shape("line", { x1: 0, x2: 100, y1: y, y2: y })),
      ...series.map(({ points, colour }) => shape("path", { class: colour, d: points.map(step).join("") })),
    ),
    tag("small", { class: "axis quiet" }, tag("span", {}, `${number(span / 60)} min ago`), tag("span", {}, "now")),
    tag("p", { class: "legend" }, ...(series.length ? series.map(key) : [tag("i", { class: "quiet" }, empty)])),
  );
}

function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 5, 6, 8, 10].find((step) => power * step >= value);
}
