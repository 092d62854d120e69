// The list of jobs. Each opens to show all that is known of it.

import { tag } from "./dom.js";
import { count, duration, moment, number } from "./format.js";
import { badge, bar, note, remark } from "./parts.js";

export function jobs({ jobs, more_jobs, isOld }, sought) {
  if (!jobs.length) return [note(sought ? "No job matches." : isOld ? "No job was running." : "No job is running.")];
  const headings = ["Job", "Model", "State", "Rows", "Failed", "Left"];
  return [
    tag("div", { class: "job-row head", "aria-hidden": "true" }, ...headings.map((text) => tag("span", {}, text))),
    ...jobs.map((job) => tag("details", { "data-key": job.id }, summary(job), details(job, isOld))),
    ...(more_jobs ? [note(`And ${number(more_jobs)} more. Search to find them.`)] : []),
  ];
}

function stateOf(job) {
  if (job.cancelling) return "cancelling";
  return job.state === "waiting" && !job.waiting ? "waiting for a worker" : job.state;
}

function timeLeft({ state, rows_per_s, total, done }) {
  return state === "running" && rows_per_s > 0 && total ? duration(Math.max(total - done, 0) / rows_per_s) : "";
}

const rowsOf = ({ done, total }) => (total == null ? number(done) : `${number(done)} of ${number(total)}`);

function summary(job) {
  const name = job.output?.replace(/\/+$/, "").split("/").pop() || job.id;
  const error = job.state === "failed" && job.error;
  return tag(
    "summary",
    { class: "job-row" },
    tag("span", { class: "name" }, name, remark(job.waiting), remark(error, "bad")),
    tag("span", { class: "model" }, job.model),
    tag("span", { class: "state" }, badge(stateOf(job))),
    bar(job.done, job.total ?? (job.state === "done" ? job.done : 0), rowsOf(job)),
    tag("span", { "data-label": "Failed", class: job.failed ? "failed bad" : "failed" }, number(job.failed)),
    tag("span", { "data-label": "Left", class: "left" }, timeLeft(job)),
  );
}

function details(job, isOld) {
  const facts = {
    Id: tag("code", {}, job.id),
    Model: job.model ?? "the default model",
    Input: job.input ?? "sent by its caller",
    Output: job.output ?? "returned to its caller",
    Started: job.started ? moment(job.started) : job.state === "queued" ? "not yet" : "not recorded",
    Ended: job.ended ? moment(job.ended) : "not yet",
    Rate: `${number(job.rows_per_s)} rows a second`,
    "Time left": job.has_ended ? null : timeLeft(job) || "not known",
    Tokens: job.tokens || null,
    Reused: job.reused ? count(job.reused, "row") : null,
    Resumed: job.resumed ? `after ${count(job.resumed, "row")}` : null,
    Truncated: job.truncated ? count(job.truncated, "row") : null,
    "Failed rows": causes(job),
  };
  const fact = ([name, value]) => tag("div", { "data-key": name }, tag("dt", {}, name), tag("dd", {}, value));
  const mayCancel = !job.has_ended || job.state === "interrupted";
  return tag(
    "div",
    { class: "job" },
    tag("dl", {}, ...Object.entries(facts).filter(([, value]) => value != null).map(fact)),
    job.state === "failed" && tag("p", { class: "quiet" }, "For the whole message, run ", tag("code", {}, `batchwell jobs ${job.id}`)),
    mayCancel && tag("button", { type: "button", "data-cancel": job.id, disabled: (isOld || job.cancelling) && "" }, "Cancel job"),
  );
}

function causes({ failed, cause_counts }) {
  if (!cause_counts.length) return failed ? number(failed) : "none";
  const line = ({ type, rows, first_row }) =>
    tag("li", {}, tag("code", {}, type), `: ${count(rows, "row")}, first on row\u00a0${first_row}`);
  return tag("ul", {}, ...cause_counts.map(line));
}
