// The small things that the status page's sections share.

import { tag } from "./dom.js";

const MOODS = {
  good: ["ready", "done", "running", "in_progress", "completed"],
  held: ["waiting", "waiting for a worker", "queued", "loading", "interrupted"],
  bad: ["failed", "all rows failed", "expired", "lost", "unserved"],
};

export const note = (text) => tag("p", { class: "quiet" }, text);
export const remark = (text, mood = "quiet") => text && tag("small", { class: mood }, text);

export function badge(state) {
  const mood = Object.keys(MOODS).find((each) => MOODS[each].includes(state));
  return tag("span", { class: `badge ${mood ?? "quiet"}` }, state);
}

export function bar(value, max, text) {
  return tag("span", { class: "bar" }, tag("progress", { value: max ? value : 0, max: max || 1, "aria-label": text }), text);
}

// A heading that ends in "#" is of a column of numbers. Each row starts with its key.
// On a phone the headings go beside the cells.
export function table(headings, rows) {
  const names = headings.map((heading) => heading.replace(/#$/, ""));
  const kind = (at) => headings[at].endsWith("#") && "number";
  const head = tag("tr", {}, ...names.map((name, at) => tag("th", { class: kind(at) }, name)));
  const row = ([key, ...cells]) =>
    tag("tr", { "data-key": key }, ...cells.map((cell, at) => tag("td", { class: kind(at), "data-label": names[at] }, cell)));
  return tag("table", {}, tag("thead", {}, head), tag("tbody", {}, ...rows.map(row)));
}
