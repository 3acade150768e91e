// The server's API. A failure is thrown as an Error whose message can be shown.

// Without the user name and key that the address may hold, which `fetch` refuses.
const BASE = new URL("v1/", location.origin + location.pathname);

async function send(method, path, { query = {}, body, signal } = {}) {
  const json = body && !(body instanceof FormData);
  const response = await fetch(new URL(`${path}?${new URLSearchParams(query)}`, BASE), {
    method,
    signal,
    headers: json ? { "Content-Type": "application/json" } : {},
    body: json ? JSON.stringify(body) : body,
  }).catch(() => {
    throw new Error("The server does not answer. Check that it is running.");
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.error?.message ?? `The server refused this: ${response.statusText || response.status}.`);
}

export const call = async (...request) => (await send(...request)).json();

/** Yields `{sources}`, each `{text}`, then `{answer}`. */
export async function* ask(body, signal) {
  const response = await send("POST", "ask", { body: { ...body, stream: true }, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  while (true) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error("The connection to the server broke before the answer was finished.");
    const lines = (pending + value).split("\n\n");
    pending = lines.pop();
    for (const line of lines) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
      if (event.answer) return;
    }
  }
}
