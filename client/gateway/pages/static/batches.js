// The batches of OpenAI's Batch API.

import { tag } from "./dom.js";
import { gibibytes, number } from "./format.js";
import { badge, bar, note, remark, table } from "./parts.js";

export function batches({ store }) {
  if (!store) return [note("Files and batches are off. Turn them on with: batchwell serve --files FOLDER_OR_URL")];
  if (!store.batches) return [note("The store of files does not answer.")];
  const rows = store.batches.map(({ id, endpoint, model, status, total, completed, failed, error }) => [
    id,
    tag("span", {}, id, remark(error, "bad")),
    badge(status),
    endpoint,
    model,
    total > 0 && bar(completed + failed, total, `${number(completed + failed)} of ${number(total)}`),
    number(failed),
  ]);
  const more = store.more_batches ? `And ${number(store.more_batches)} more. ` : "";
  return [
    rows.length ? table(["Batch", "Status", "Endpoint", "Model", "Lines", "Failed#"], rows) : note("There is no batch."),
    note(`${more}The store holds ${gibibytes(store.used_bytes)} of ${gibibytes(store.max_bytes)} GiB.`),
  ];
}
