import { load, shape, table, tag } from "./page.js";

const EVERY_MS = 2000;
const COLOURS = 6;
const GOOD = ["ready", "done", "running", "in_progress", "completed"];
const BAD = ["failed", "interrupted", "expired"];

const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const percent = (share) => `${Math.round(share * 100)}%`;
const gibibytes = (bytes) => number(bytes / 2 ** 30);
const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);
const note = (text) => tag("p", { class: "quiet" }, text);

function badge(state) {
  const mood = GOOD.includes(state) ? "good" : BAD.includes(state) ? "bad" : "";
  return tag("span", { class: `badge ${mood}` }, state);
}

function bar(value, max, text) {
  return tag("label", { class: "bar" }, tag("progress", max ? { value, max } : {}), text);
}

function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

function servedModels({ workers }) {
  return workers.flatMap((worker) => Object.entries(worker.models).map(([name, model]) => ({ ...model, name })));
}

function figures(status) {
  const shown = {
    "rows a second": number(sum(servedModels(status), (model) => model.rows_per_s)),
    "workers ready": `${status.workers.filter((worker) => worker.state === "ready").length} of ${status.workers.length}`,
    "waiting in queues": number(sum(status.queues, (queue) => queue.depth)),
    "requests at this gateway": number(status.in_flight),
  };
  return Object.entries(shown).map(([label, value]) => tag("p", {}, tag("strong", {}, value), label));
}

function throughput({ history, sample_every_s }) {
  const names = [...new Set(history.flatMap(Object.keys))].sort();
  const highest = Math.max(1, ...history.flatMap(Object.values));
  const step = 10 ** Math.floor(Math.log10(highest));
  const top = Math.ceil(highest / step) * step;
  const span = Math.max(history.length - 1, 30);
  const [width, height, left, margin] = [document.getElementById("throughput").clientWidth, 170, 64, 20];
  const x = (age) => width - 2 - (age / span) * (width - 2 - left);
  const y = (rate) => height - margin - (rate / top) * (height - 1.5 * margin);
  const text = (x, y, anchor, words) => shape("text", { x, y, "text-anchor": anchor }, words);
  const line = (name, at) => {
    const points = history.map((rates, index) => `${x(history.length - 1 - index)},${y(rates[name] ?? 0)}`);
    return shape("polyline", { class: `series-${at % COLOURS}`, points: points.join(" ") });
  };
  const chart = shape(
    "svg",
    { width, height, role: "img", "aria-label": "Each model's rows a second, over time" },
    ...[0, top / 2, top].flatMap((rate) => [
      shape("line", { x1: left, x2: width, y1: y(rate), y2: y(rate) }),
      text(left - 8, y(rate) + 4, "end", number(rate)),
    ]),
    text(left, height - 3, "start", `${duration(span * sample_every_s)} ago`),
    text(width, height - 3, "end", "now"),
    ...names.map(line),
  );
  const keys = names.map((name, at) => tag("span", { class: `series-${at % COLOURS}` }, name));
  return [chart, tag("p", { class: "legend" }, ...keys)];
}

function jobs({ jobs, more_jobs }) {
  if (!jobs.length) return [note("No job is running.")];
  const rows = jobs.map((job) => {
    const isMoving = job.state === "running" && job.rows_per_s > 0 && job.total;
    const words = job.total == null ? number(job.done) : `${number(job.done)} of ${number(job.total)}`;
    const notes = job.notes.map((text) => tag("small", { class: "quiet" }, text));
    return [
      tag("span", {}, job.output ?? job.id, ...notes, job.error && tag("small", { class: "bad" }, job.error)),
      job.model,
      badge(job.state),
      bar(job.done, job.total ?? Number(job.state !== "running"), words),
      job.output ? number(job.failed) : "",
      isMoving ? duration(Math.max(job.total - job.done, 0) / job.rows_per_s) : "",
    ];
  });
  const more = more_jobs ? [note(`And ${number(more_jobs)} more.`)] : [];
  return [table(["Job", "Model", "State", "Rows", "Failed#", "Left#"], rows), ...more];
}

function batches({ store }) {
  if (!store) return [note("Files and batches are off. Turn them on with: batchwell serve --files FOLDER_OR_URL")];
  if (!store.batches) return [note("The store of files does not answer.")];
  const rows = store.batches.map(({ id, endpoint, model, status, total, completed, failed, error }) => [
    tag("span", {}, id, error && tag("small", { class: "bad" }, error)),
    endpoint,
    model ?? "",
    badge(status),
    total ? bar(completed + failed, total, `${number(completed + failed)} of ${number(total)}`) : "",
    number(failed),
  ]);
  const more = store.more_batches ? `And ${number(store.more_batches)} more. ` : "";
  return [
    rows.length ? table(["Batch", "Endpoint", "Model", "Status", "Lines", "Failed#"], rows) : note("There is no batch."),
    note(`${more}The store holds ${gibibytes(store.used_bytes)} of ${gibibytes(store.max_bytes)} GiB.`),
  ];
}

function workers({ workers }) {
  if (!workers.length) return [note("No worker is up. Start one with: celery -A tasks worker -Q gpu0")];
  const rows = workers.map(({ name, state, device, device_name, memory, models, reload_errors }) => {
    const busy = Math.min(sum(Object.values(models), (model) => model.usage?.busy_share ?? 0), 1);
    const errors = Object.values(reload_errors).map((error) => tag("small", { class: "bad" }, error));
    return [
      tag("span", {}, name, ...errors),
      badge(state),
      `${device} (${device_name})`,
      bar(busy, 1, percent(busy)),
      memory ? bar(memory.used, memory.total, `${gibibytes(memory.used)} of ${gibibytes(memory.total)} GiB`) : "none",
    ];
  });
  return [table(["Worker", "State", "Device", "Busy", "GPU memory"], rows)];
}

function models(status) {
  const all = servedModels(status);
  if (!all.length) return [note("No model is loaded.")];
  const rows = [...new Set(all.map((model) => model.name))].sort().map((name) => {
    const each = all.filter((model) => model.name === name);
    const total = (key) => sum(each, (model) => model[key] ?? model.usage?.[key] ?? 0);
    const ratio = (above, below, show) => (total(below) ? show(total(above) / total(below)) : "");
    return [
      name,
      each[0].kind ?? "predictor",
      [...new Set(each.map((model) => model.precision))].join(" "),
      `${each.filter((model) => model.ready).length} of ${each.length}`,
      ...["rows_per_s", "rows"].map((key) => number(total(key))),
      ratio("rows", "micro_batches", number),
      ratio("padding", "tokens", percent),
      ...["failures", "restarts"].map((key) => number(total(key))),
    ];
  });
  const numbers = ["Ready", "Rows/s", "Rows", "Micro-batch", "Padding", "Errors", "Restarts"];
  return [table(["Model", "Kind", "Precision", ...numbers.map((heading) => `${heading}#`)], rows)];
}

function queues({ queues, workers }) {
  const shown = queues.filter((queue) => queue.depth || workers.some((worker) => worker.queue === queue.name));
  if (!shown.length) return [note("Nothing waits.")];
  const rows = shown.map((queue) => [queue.name, queue.lane, number(queue.depth), queue.depth ? duration(queue.longest_wait_s) : ""]);
  return [table(["Queue", "Lane", "Waiting#", "Oldest#"], rows)];
}

function warn(trouble) {
  Object.assign(document.getElementById("trouble"), { textContent: trouble, hidden: !trouble });
}

function show(status) {
  warn(status.trouble);
  document.getElementById("version").textContent = status.version;
  Object.assign(document.getElementById("flower"), { href: status.flower_url, hidden: !status.flower_url });
  for (const [id, part] of Object.entries({ figures, throughput, jobs, batches, workers, models, queues })) {
    document.getElementById(id).replaceChildren(...part(status));
  }
}

async function refresh() {
  try {
    const status = await load("pages/status.json");
    // Drawing again would drop what the reader is about to copy.
    if (getSelection().isCollapsed) show(status);
  } catch (error) {
    warn(`The gateway does not answer (${error.message}). These figures are old.`);
  }
  setTimeout(refresh, EVERY_MS);
}

refresh();
