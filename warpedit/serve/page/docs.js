// The OpenAPI spec as a page.

import { get } from "./api.js";
import { byId, fill, h } from "./dom.js";

const spec = await get("openapi.json");

const resolved = (schema) => (schema.$ref ? spec.components.schemas[schema.$ref.split("/").at(-1)] : schema);

function typeOf(given) {
  const schema = resolved(given);
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" | ");
  if (schema.enum) return schema.enum.join(" | ");
  if (schema.items) return `[${typeOf(schema.items)}]`;
  if (schema.properties) return `{${Object.keys(schema.properties).join(", ")}}`;
  return schema.format === "binary" ? "file" : schema.type;
}

function field(name, schema, isRequired) {
  const usual = schema.default === undefined ? "" : `, default ${schema.default}`;
  const type = `${typeOf(schema)}${isRequired ? ", required" : usual}`;
  return [h("dt", {}, h("code", {}, name)), h("dd", {}, schema.description, " ", h("span.note", {}, type))];
}

function body([media, { schema }]) {
  const whole = resolved(schema.anyOf?.[0] ?? schema);
  const fields = Object.entries(whole.properties ?? { body: whole });
  return [h("h3", {}, media), h("dl", {}, fields.map(([name, one]) => field(name, one, whole.required?.includes(name))))];
}

function route(path, [method, { description, parameters, requestBody, responses }]) {
  const reply = responses[200].content["application/json"]?.schema;
  return h(
    "section.card",
    {},
    h("h2", {}, h("span.badge", {}, method.toUpperCase()), " ", h("code", {}, path)),
    h("p", {}, description),
    parameters && [h("h3", {}, "Query"), h("dl", {}, parameters.map(({ name, schema, required }) => field(name, schema, required)))],
    Object.entries(requestBody?.content ?? {}).map(body),
    reply && typeOf(reply) && [h("h3", {}, "Reply"), h("code", {}, typeOf(reply))],
  );
}

fill(
  byId("routes"),
  h("p", {}, spec.info.description, " A failure is ", h("code", {}, '{"error": cause}'), "."),
  Object.entries(spec.paths).map(([path, methods]) => Object.entries(methods).map((entry) => route(path, entry))),
);
