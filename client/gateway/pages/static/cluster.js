// The main figures, and the tables of workers, models and queues.

import { tag } from "./dom.js";
import { duration, gibibytes, moment, number, percent } from "./format.js";
import { badge, bar, note, remark, table } from "./parts.js";

const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);

export function figures({ models, workers, queues, in_flight }) {
  const inState = (state) => workers.filter((worker) => worker.state === state).length;
  const [lost, stranded] = [inState("lost"), sum(queues, (queue) => (queue.is_read ? 0 : queue.depth))];
  const figure = (value, label, warning) => tag("p", {}, tag("strong", {}, value), label, warning);
  return [
    figure(number(sum(models, (model) => model.rows_per_s)), "rows a second"),
    figure(`${inState("ready")} of ${workers.length}`, "workers ready", lost > 0 && remark(`${lost} lost`, "bad")),
    figure(
      number(sum(queues, (queue) => queue.depth)),
      "waiting in queues",
      stranded > 0 && remark(`${number(stranded)} with no worker`, "held"),
    ),
    figure(number(in_flight), "requests at this gateway"),
  ];
}

export function workers({ workers, isOld }) {
  if (!workers.length) return [note(isOld ? "No worker was up." : "No worker is up. Start one with: celery -A tasks worker -Q gpu0")];
  const rows = workers.map(({ name, state, seen, device, device_name, memory, busy, reload_errors }) => [
    name,
    tag(
      "span",
      {},
      name,
      state === "lost" && remark(`Its last report was at ${moment(seen)}.`),
      ...Object.values(reload_errors).map((error) => remark(error, "bad")),
    ),
    badge(state),
    `${device} (${device_name})`,
    busy != null && bar(busy, 1, percent(busy)),
    memory && bar(memory.used, memory.total, `${gibibytes(memory.used)} of ${gibibytes(memory.total)} GiB`),
  ]);
  const columns = workers.some((worker) => worker.memory) ? 5 : 4;
  const headings = ["Worker", "State", "Device", "Busy", "GPU memory"].slice(0, columns);
  return [table(headings, rows.map((row) => row.slice(0, columns + 1)))];
}

export function models({ models, isOld }) {
  if (!models.length) return [note(isOld ? "No model was loaded." : "No model is loaded.")];
  const rows = models.map(({ name, state, waiting, kind, precisions, ready, workers, rows_per_s, totals }) => {
    const ratio = (above, below, show) => (totals[below] ? show(totals[above] / totals[below]) : "");
    return [
      name,
      tag("span", {}, name, remark(waiting)),
      badge(state),
      [kind, ...precisions].filter(Boolean).join(", "),
      `${ready} of ${workers}`,
      number(rows_per_s),
      number(totals.rows ?? 0),
      ratio("rows", "micro_batches", number),
      ratio("padding", "tokens", percent),
      number(totals.failures ?? 0),
      number(totals.restarts ?? 0),
    ];
  });
  const numbers = ["Workers", "Rows/s", "Rows", "Micro-batch", "Padding", "Errors", "Restarts"];
  return [table(["Model", "State", "Kind", ...numbers.map((heading) => `${heading}#`)], rows)];
}

export function queues({ queues, isOld }) {
  if (!queues.length) return [note(isOld ? "Nothing was waiting." : "Nothing waits.")];
  const rows = queues.map(({ name, lane, depth, longest_wait_s, is_read }) => [
    name,
    name,
    badge(is_read ? "served" : "waiting for a worker"),
    lane,
    number(depth),
    duration(longest_wait_s),
  ]);
  return [table(["Queue", "State", "Lane", "Waiting#", "Oldest#"], rows)];
}
