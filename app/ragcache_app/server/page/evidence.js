// What an answer was made from: its sources, and the map of its prompt.

import { count, number, percent, strip, tag } from "./dom.js";

const ORIGINS = ["reused", "recomputed", "fresh"];

export function sources(hits) {
  return hits.map(({ document_id, metadata, text }, index) => {
    const place = [document_id, metadata.page && `page ${metadata.page}`, metadata.sheet, metadata.heading];
    const summary = tag("summary", tag("b", `${index + 1}`), place.filter(Boolean).join(" · "));
    return tag("li", tag("details", summary, tag("p", text)));
  });
}

export function promptMap({ prompt, usage }) {
  const share = (origin) => usage[`${origin}_tokens`];
  const legend = ORIGINS.map((origin) =>
    tag(`li.${origin}`, tag("b", number(share(origin))), ` ${origin} (${percent(share(origin), usage.prompt_tokens)})`),
  );
  const text = tag("div.prompt", prompt.map((part) => Object.assign(tag(`span.${part.origin}`, part.text), { title: part.origin })));
  return [
    tag("h3", "The prompt, from its first token to its last"),
    strip(prompt.map(({ origin, tokens }) => ({ origin, size: tokens })), "The prompt's tokens in order, by origin"),
    tag("ul.legend", legend),
    tag("details", tag("summary", `Read the prompt: ${count(usage.prompt_tokens, "token")}, policy ${usage.policy}`), text),
  ];
}
