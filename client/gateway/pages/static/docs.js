// Starts Swagger UI, with the reader's key and an example for each model.

import { addExamples, modelList } from "./examples.js";
import { address, call } from "./gateway.js";

function warn(text) {
  Object.assign(document.getElementById("trouble"), { textContent: text, hidden: !text });
}

function followColourScheme() {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const follow = () => document.documentElement.classList.toggle("dark-mode", dark.matches);
  dark.addEventListener("change", follow);
  follow();
}

async function start() {
  const [spec, about] = await Promise.all([call("openapi.json"), call("pages/docs.json")]);
  warn(about.trouble);
  document.getElementById("models").append(...modelList(about));
  addExamples(spec, about.models);
  const viewer = SwaggerUIBundle({
    dom_id: "#viewer",
    spec: { ...spec, servers: [{ url: address(".").href.replace(/\/$/, "") }] },
    tryItOutEnabled: true,
    defaultModelsExpandDepth: -1,
    validatorUrl: null, // By default it shows a badge from an outside host.
    onComplete: () => about.key && viewer.preauthorizeApiKey("key", about.key),
  });
}

followColourScheme();
start().catch((error) => warn(`This page could not be loaded: ${error.message}`));
