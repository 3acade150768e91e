// The cache's figures.

import { call } from "./api.js";
import { byId, failure, number, percent, size, tag } from "./dom.js";

const sum = (counts) => Object.values(counts).reduce((total, value) => total + value, 0);

function headline(status, { lookups, prompt_tokens }) {
  const figures = {
    "Prompt tokens reused": percent(prompt_tokens.reused, sum(prompt_tokens)),
    "Chunk hit rate": percent(sum(lookups) - lookups.miss, sum(lookups)),
    "Chunks": number(status.chunks),
    "Chunks with KV": percent(status.kv.coverage, status.chunks && 1),
  };
  return tag("dl.figures", Object.entries(figures).map(([name, value]) => tag("div", tag("dt.quiet", name), tag("dd", value))));
}

function tiers({ bytes, lookups, evictions }) {
  const rows = Object.keys(bytes).map((tier) => {
    const cells = [size(bytes[tier]), number(lookups[tier] ?? 0), number(evictions[tier] ?? 0)];
    return tag("tr", tag("th", tier[0].toUpperCase() + tier.slice(1)), cells.map((cell) => tag("td", cell)));
  });
  return tag("table.tiers", tag("tr", ["Tier", "Stored", "Hits", "Evictions"].map((name) => tag("th", name))), rows);
}

export async function showFigures() {
  try {
    const [status, figures, models] = await Promise.all(["status", "figures", "models"].map((path) => call("GET", path)));
    byId("model").textContent = models.data[0].id;
    byId("figures").replaceChildren(headline(status, figures), tiers(figures));
  } catch (error) {
    byId("figures").replaceChildren(failure(error));
  }
}
