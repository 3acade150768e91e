// The list of documents, and what each change to them cost.

import { call } from "./api.js";
import { busy, byId, count, failure, strip, tag } from "./dom.js";
import { openEditor } from "./editor.js";

const PAGE = 50;
const MOST_CHUNKS_DRAWN = 100;

let shown = PAGE;
let onChanged;

const report = (...lines) => byId("change").replaceChildren(...lines.filter(Boolean));

function cost({ computed_chunks, computed_tokens, cold_chunks }) {
  const cold = cold_chunks ? ` ${count(cold_chunks, "chunk")} did not fit the disk budget.` : "";
  return `${count(computed_chunks, "chunk")} computed (${count(computed_tokens, "token")}).${cold}`;
}

/** Shows that `work` is running, then the lines that it returns, or its failure. */
async function attempt(label, work) {
  report(busy(label));
  report(...(await work().catch((error) => [failure(error)])));
}

async function change(label, work) {
  await attempt(label, work);
  await onChanged();
}

async function chunksOf(id) {
  const body = { question: id, k: MOST_CHUNKS_DRAWN, filter: { document_id: id } };
  return (await call("POST", "search", { body })).map(({ text }) => text);
}

function chunkStrip(text, before, after) {
  const ordered = after.toSorted((one, other) => text.indexOf(one) - text.indexOf(other));
  const parts = ordered.map((chunk) => ({ origin: before.includes(chunk) ? "reused" : "recomputed", size: chunk.length }));
  const total = (origin) => parts.filter((part) => part.origin === origin).length;
  const legend = [tag("li.reused", `${total("reused")} kept`), tag("li.recomputed", `${total("recomputed")} changed`)];
  return tag("div", strip(parts, "The document's chunks in order"), tag("ul.legend", legend));
}

async function save(id, text) {
  const before = await chunksOf(id);
  const changes = await call("PUT", "document", { query: { id }, body: { text } });
  const after = await chunksOf(id);
  const drawn = Math.max(before.length, after.length) < MOST_CHUNKS_DRAWN && chunkStrip(text, before, after);
  report(tag("p", tag("b", `Saved ${id}. `), cost(changes)), drawn);
  await onChanged();
}

async function upload(files) {
  const lines = [];
  for (const file of files) {
    report(...lines, busy(`Reading ${file.name} and computing its KV`));
    const body = new FormData();
    body.append("file", file);
    const describe = (changes) => tag("p", tag("b", `${changes.added ? "Added" : "Replaced"} ${file.name}. `), cost(changes));
    lines.push(await call("POST", "files", { body }).then(describe, failure));
  }
  return lines;
}

function row({ document_id: id, chunks, characters }) {
  const query = { id };
  const edit = () =>
    attempt(`Opening ${id}`, async () => {
      openEditor(await call("GET", "document", { query }), save);
      return [];
    });
  const erase = () =>
    confirm(`Delete ${id} and its KV?`) &&
    change(`Deleting ${id}`, async () => {
      await call("DELETE", "document", { query });
      byId("upload").focus();
      return [tag("p", `Deleted ${id}.`)];
    });
  const button = (selector, verb, onclick) => Object.assign(tag(selector, verb), { ariaLabel: `${verb} ${id}`, onclick });
  const about = tag("div", id, tag("p.quiet", `${count(chunks, "chunk")} · ${count(characters, "character")}`));
  return Object.assign(tag("li", about, button("button", "Edit", edit), button("button.danger", "Delete", erase)), { about, key: id });
}

export async function showDocuments() {
  const list = byId("document-list");
  try {
    const documents = await call("GET", "documents", { query: { limit: shown + 1 } });
    const rows = documents.slice(0, shown).map(row);
    if (JSON.stringify(rows.map(({ key }) => key)) === JSON.stringify([...list.children].map(({ key }) => key))) {
      // The same rows stay in place, and so does the keyboard's focus.
      rows.forEach(({ about }, index) => list.children[index].firstChild.replaceWith(about));
    } else list.replaceChildren(...rows);
    byId("more").hidden = documents.length <= shown;
    byId("no-documents").hidden = documents.length > 0;
    byId("suggestions").hidden = !documents.some(({ document_id }) => document_id === "demo/crew.md");
  } catch (error) {
    list.replaceChildren(tag("li", failure(error)));
  }
}

export function startDocuments(refresh) {
  onChanged = refresh;
  const files = byId("files");
  byId("upload").onclick = () => files.click();
  files.onchange = () => {
    const chosen = [...files.files];
    files.value = "";
    change("Uploading", () => upload(chosen));
  };
  byId("write").onclick = () => openEditor(null, save);
  byId("more").onclick = () => showDocuments((shown += PAGE));
  byId("load-demo").onclick = () => {
    byId("no-documents").hidden = true;
    byId("question").focus();
    change("Computing the KV of the sample documents", async () => [tag("p", cost(await call("POST", "demo")))]);
  };
}
