// Questions and their answers. Each question stands alone: earlier ones are not sent with it.

import { ask } from "./api.js";
import { busy, byId, duration, failure, tag } from "./dom.js";
import { promptMap, sources } from "./evidence.js";

const RACE_TOKENS = 64;

/** One run of a question: a bar that grows until the first token, and the text. */
class Lane {
  ms = 0;

  constructor(title, origin) {
    this.bar = tag(`span.${origin}`);
    this.time = tag("span.time");
    this.text = tag("div.answer", tag("p.quiet", "Waits its turn"));
    this.element = tag("div.lane", tag("h3", title), tag("div.strip", this.bar), this.time, this.text);
  }

  draw(longest) {
    this.bar.style.width = `${(100 * this.ms) / longest}%`;
    this.time.textContent = this.ms ? duration(this.ms) : "";
  }

  /** The clock shown while waiting is the browser's; the server's own measurement then replaces it. */
  async run(request, signal, redraw, onSources) {
    const started = performance.now();
    const clock = setInterval(() => redraw((this.ms = performance.now() - started)), 100);
    let text = "";
    this.text.replaceChildren(busy("Reading the prompt"));
    try {
      for await (const event of ask(request, signal)) {
        if (event.sources) onSources?.(event.sources);
        else clearInterval(clock);
        if (event.text) this.text.textContent = (text += event.text).trimStart();
        if (event.answer) {
          this.ms = event.answer.usage.ttft_ms;
          if (event.answer.finish_reason === "length") this.text.append(" …");
          redraw();
          return event.answer;
        }
      }
    } finally {
      clearInterval(clock);
      if (!text) this.text.replaceChildren();
    }
  }
}

function verdict(fused, full) {
  if (fused.policy === "exact") return ["Nothing was fused, so both runs were full prefills."];
  const ratio = full.ttft_ms / fused.ttft_ms;
  const figure = ratio >= 1 ? `${ratio.toFixed(1)}× sooner` : `${(1 / ratio).toFixed(1)}× later`;
  return [tag("strong", figure), " to the first token, on the same prompt"];
}

async function answer(request, racing, signal) {
  const lanes = racing ? [new Lane("Fused", "reused"), new Lane("Full prefill", "fresh")] : [new Lane("First token", "reused")];
  const [result, note, map] = [tag("p.verdict"), tag("p.quiet"), tag("div.map")];
  const cited = Object.assign(tag("ol.sources"), { ariaLabel: "Sources" });
  const runs = racing ? tag("div.lanes", lanes.map((lane) => lane.element)) : lanes[0].text;
  const turn = tag("article.turn.card", tag("h2", request.question), result, runs, note, map, cited);
  Object.assign(turn, { ariaLive: "polite", ariaBusy: true });
  byId("turns").append(turn);
  turn.scrollIntoView();

  const redraw = () => lanes.forEach((lane) => lane.draw(Math.max(...lanes.map(({ ms }) => ms))));
  // In a race neither run may profit from the other, or from an earlier question.
  const fair = racing ? { prefix_cache: false, max_tokens: RACE_TOKENS } : {};
  try {
    const first = await lanes[0].run({ ...request, ...fair }, signal, redraw, (hits) => cited.append(...sources(hits)));
    map.append(...promptMap(first));
    const timing = racing ? "" : `First token in ${duration(first.usage.ttft_ms)}. `;
    note.textContent = timing + (first.usage.note ? `Note: ${first.usage.note}` : "");
    if (racing) {
      const full = await lanes[1].run({ ...request, ...fair, policy: "exact" }, signal, redraw);
      result.append(...verdict(first.usage, full.usage));
    }
  } catch (error) {
    if (!lanes.at(-1).ms) lanes.at(-1).text.replaceChildren();
    runs.after(signal.aborted ? tag("p.quiet", "Stopped.") : failure(error));
    return signal.aborted;
  } finally {
    turn.ariaBusy = false;
  }
  return true;
}

export function startChat(onAnswered) {
  const question = byId("question");
  let running = null;

  function setRunning(controller) {
    running = controller;
    if (document.activeElement.matches("#ask, #race, #stop")) question.focus();
    byId("ask").hidden = byId("race").hidden = Boolean(controller);
    byId("stop").hidden = !controller;
  }

  byId("composer").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return;
    const ratio = byId("ratio").value ? byId("ratio").valueAsNumber / 100 : null;
    const request = { question: question.value, k: byId("k").valueAsNumber, policy: byId("policy").value, ratio };
    byId("welcome").hidden = true;
    question.value = "";
    setRunning(new AbortController());
    const answered = await answer(request, event.submitter?.id === "race", running.signal);
    if (!answered) question.value ||= request.question;
    setRunning(null);
    onAnswered();
  });
  byId("stop").addEventListener("click", () => running.abort());
  question.addEventListener("keydown", ({ key }) => {
    if (key === "Escape") running?.abort();
    if (key === "ArrowUp") question.value ||= byId("turns").lastElementChild?.firstElementChild.textContent ?? "";
  });
  for (const suggestion of byId("suggestions").querySelectorAll("button")) {
    suggestion.addEventListener("click", () => {
      question.value = suggestion.textContent;
      byId("race").focus();
      byId("race").click();
    });
  }
}
