// Keeps the status page up to date, and acts on what its reader does.

import { batches } from "./batches.js";
import { charts } from "./charts.js";
import { figures, models, queues, workers } from "./cluster.js";
import { moment } from "./format.js";
import { call, useKey } from "./gateway.js";
import { jobs } from "./jobs.js";
import { note } from "./parts.js";
import { patch } from "./patch.js";

const EVERY_MS = 2000;
const CANCEL_MS = 30_000;
const FROM_REDIS = { jobs, workers, models, queues };

const element = (id) => document.getElementById(id);
let last = null; // The last status, and when its figures were true.
let [timer, asked] = [null, 0];

function say(id, text) {
  patch(element(id), text ? [new Text(text)] : []);
  element(id).hidden = !text;
}

function show(trouble) {
  const isKnown = last?.trueAt != null;
  const age = isKnown ? `These figures are old: they are from ${moment(last.trueAt)}.` : "Nothing is known of the cluster yet.";
  say("trouble", trouble && `${trouble} ${age}`);
  document.body.classList.toggle("old", Boolean(trouble) && isKnown);
  if (!last) return;
  const status = { ...last.status, isOld: Boolean(trouble) };
  say("version", status.version);
  Object.assign(element("flower"), { href: status.flower_url, hidden: !status.flower_url });
  patch(element("figures"), isKnown ? figures(status) : []);
  patch(element("charts"), isKnown ? charts(status) : []);
  patch(element("batches"), batches(status));
  for (const [id, part] of Object.entries(FROM_REDIS)) {
    patch(element(id), isKnown ? part(status, last.sought) : [note("Not known.")]);
  }
}

async function refresh() {
  clearTimeout(timer);
  const [turn, sought] = [++asked, element("find").value.trim()];
  const [status, error] = await call(`pages/status.json?find=${encodeURIComponent(sought)}`).then(
    (status) => [status, null],
    (error) => [null, error],
  );
  if (turn !== asked) return; // A later refresh has begun.
  timer = setTimeout(refresh, EVERY_MS);
  element("key").hidden = error?.status !== 401;
  if (error) return show(error.status === 401 ? "The gateway does not take this key." : "The gateway does not answer.");
  // A gateway that has started during an outage knows less than this page does.
  if (status.age_s != null || last?.trueAt == null) {
    last = { status, sought, trueAt: status.age_s == null ? null : Date.now() / 1000 - status.age_s };
  }
  show(status.trouble);
}

async function cancel(id) {
  if (!confirm(`Cancel the job ${id}?`)) return;
  say("refusal", "");
  setTimeout(refresh, 200); // To show that it is stopping.
  try {
    await call(`v1/jobs/${encodeURIComponent(id)}/cancel`, "POST", CANCEL_MS);
  } catch (error) {
    say("refusal", `Cancelling ${id} failed. ${error.message}`);
  }
  refresh();
}

element("jobs").addEventListener("click", ({ target }) => target.dataset.cancel && cancel(target.dataset.cancel));
element("find").addEventListener("input", refresh);
element("key").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(event.target.elements.key.value.trim());
  event.target.reset();
  refresh();
});
refresh();
