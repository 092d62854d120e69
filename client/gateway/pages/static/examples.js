// Each model's example: as a command to copy, and among the examples of the OpenAPI document.

import { tag } from "./dom.js";
import { address } from "./gateway.js";
import { badge, note } from "./parts.js";

// Beyond this a body goes on standard input, as one argument may hold only so much.
const LONGEST_ARGUMENT = 50_000;
const NEXT_LINE = " \\\n  ";
const GUESS = "Its predictor has no `example`, so this sends a text. Put a row of your own in its place.";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// The key is copied with the command, but is kept from anyone who only sees the screen.
function header(key) {
  if (!key) return ['-H "Authorization: Bearer $BATCHWELL_API_KEY"'];
  return ["-H 'Authorization: Bearer ", tag("span", { class: "covered" }, quoted(key).slice(1, -1)), "'"];
}

function command(body, { needs_key, key }) {
  const json = JSON.stringify(body);
  const data = json.length > LONGEST_ARGUMENT ? `-d @- <<'JSON'\n${json}\nJSON` : `-d ${quoted(json)}`;
  return [`curl ${quoted(address("v1/infer").href)}`, NEXT_LINE, ...(needs_key ? [...header(key), NEXT_LINE] : []), data];
}

export function modelList(about) {
  if (!about.models.length) return [note(about.trouble ? "Not known." : "No worker is up, so no model is known.")];
  return about.models.map(({ name, kind, ready, bodies, is_guess }, at) =>
    tag(
      "details",
      { open: at === 0 && "" },
      tag("summary", {}, tag("strong", {}, name), tag("span", { class: "quiet" }, kind), !ready && badge("unserved")),
      tag("pre", {}, ...command(bodies["/v1/infer"], about)),
      ready && is_guess && note(GUESS),
    ),
  );
}

// The viewer would otherwise invent a value for every optional field.
function leastBody(schema, model) {
  const given = Object.entries(schema.properties).filter(([, field]) => field.examples);
  const body = Object.fromEntries(given.map(([name, field]) => [name, field.examples[0]]));
  return schema.properties.model && model ? { model, ...body } : body;
}

export function addExamples(spec, models) {
  // The viewer begins with the first, which should be one that is known to work.
  const ready = models.filter((model) => model.ready).sort((a, b) => a.is_guess - b.is_guess);
  const { schemas } = spec.components;
  for (const [path, methods] of Object.entries(spec.paths)) {
    // Choosing an example would not change a model that is named in the path.
    const able = ready.filter((model) => model.bodies[path]).slice(0, path.includes("{model}") ? 1 : undefined);
    for (const { parameters, requestBody } of Object.values(methods)) {
      const content = requestBody?.content["application/json"];
      if (content && able.length) {
        content.examples = Object.fromEntries(able.map(({ name, bodies }) => [name, { value: bodies[path] }]));
      } else if (content) {
        content.example = leastBody(schemas[content.schema.$ref.split("/").pop()], ready[0]?.name);
      }
      for (const parameter of parameters) {
        if (parameter.name === "model") parameter.example = (able[0] ?? ready[0])?.name;
        if (parameter.name === "version") parameter.example = "1";
      }
    }
  }
  const listener = ready.find((model) => model.kind === "transcribe");
  if (listener) schemas.TranscriptionForm.properties.model = { type: "string", example: listener.name };
}
