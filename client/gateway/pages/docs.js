import { address, load, table, tag } from "./page.js";

const api = await load("openapi.json");

const resolved = (schema) => (schema?.$ref ? api.components.schemas[schema.$ref.split("/").pop()] : schema);

function prose(text = "") {
  return tag("span", {}, ...text.split("`").map((part, at) => (at % 2 ? tag("code", {}, part) : part)));
}

function typeOf(given) {
  const schema = resolved(given) ?? {};
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" | ");
  if (schema.items) return `[${typeOf(schema.items)}]`;
  return schema.properties ? `{${Object.keys(schema.properties).join(", ")}}` : (schema.type ?? "any");
}

function fields(heading, schema) {
  if (!schema?.properties) return null;
  const rows = Object.entries(schema.properties).map(([name, field]) => [
    tag("code", {}, schema.required?.includes(name) ? name : `${name}?`),
    typeOf(field),
    prose(field.description),
  ]);
  return table([heading, "Type", ""], rows);
}

function command(method, path, body, form) {
  const url = address(".").href + path.slice(1).replace(/{(\w+)}/g, (_, name) => name.toUpperCase());
  if (form) {
    const examples = Object.entries(form.properties).filter(([, field]) => field.examples);
    return `curl ${url} ${examples.map(([name, field]) => `-F ${name}=${field.examples[0]} `).join("")}-F file=@FILE`;
  }
  if (!body) return `curl ${method === "get" ? "" : `-X ${method.toUpperCase()} `}${url}`;
  const examples = Object.entries(body.properties).filter(([, field]) => field.examples);
  return `curl ${url} -d '${JSON.stringify(Object.fromEntries(examples.map(([name, field]) => [name, field.examples[0]])))}'`;
}

function described({ method, path, summary, description, parameters, requestBody, responses }) {
  const schemaOf = (part) => resolved(part?.content?.["application/json"]?.schema);
  const form = resolved(requestBody?.content["multipart/form-data"]?.schema);
  const query = parameters.filter((each) => each.in === "query").map(({ name, schema }) => [name, schema]);
  const statuses = Object.entries(responses).map(([status, response]) => [status, prose(response.description)]);
  return tag(
    "details",
    {},
    tag("summary", {}, tag("code", {}, `${method.toUpperCase()} ${path}`), prose(summary)),
    description ? tag("p", {}, prose(description)) : null,
    tag("pre", {}, command(method, path, schemaOf(requestBody), form)),
    query.length ? fields("Query", { properties: Object.fromEntries(query) }) : null,
    fields("Request", form ?? schemaOf(requestBody)),
    fields("Response", schemaOf(Object.values(responses)[0])),
    table(["Status", ""], statuses),
  );
}

const operations = Object.entries(api.paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, operation]) => ({ ...operation, method, path })),
);
document.querySelector("main").append(
  ...api.info.description.split("\n\n").map((text) => tag("p", {}, prose(text))),
  ...[...new Set(operations.map((operation) => operation.tags[0]))].map((title) =>
    tag("section", {}, tag("h2", {}, title), ...operations.filter((each) => each.tags[0] === title).map(described)),
  ),
);
