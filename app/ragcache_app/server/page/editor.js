// The dialog in which a document is written or changed.

import { call } from "./api.js";
import { busy, byId, failure } from "./dom.js";

/** `stored` is null for a new document. The dialog stays open, with its text, until `save(id, text)` succeeds. */
export function openEditor(stored, save) {
  const [dialog, id, text, status] = ["editor", "editor-id", "editor-text", "editor-status"].map(byId);
  Object.assign(id, { value: stored?.document_id ?? "", readOnly: Boolean(stored) });
  text.value = stored?.text ?? "";
  byId("editor-note").hidden = !stored?.origin;
  status.replaceChildren();

  // A text area turns every line end into "\n", which would change each chunk of a file that has others.
  const edited = () => (stored?.text.includes("\r\n") ? text.value.replaceAll("\n", "\r\n") : text.value);
  const exists = () => call("GET", "document", { query: { id: id.value } }).then(Boolean, () => false);

  byId("editor-cancel").onclick = () => dialog.close();
  dialog.onsubmit = async (event) => {
    event.preventDefault();
    byId("editor-save").disabled = true;
    status.replaceChildren(busy("Computing the KV of what changed"));
    try {
      if (!stored && (await exists())) throw new Error("A document has this name already. Choose another.");
      await save(stored?.document_id ?? id.value, edited());
      dialog.close();
    } catch (error) {
      status.replaceChildren(failure(error));
    } finally {
      byId("editor-save").disabled = false;
    }
  };
  dialog.showModal();
  text.setSelectionRange(0, 0);
  (stored ? text : id).focus();
}
