// One side of the comparison: its samples and their score. Model text only becomes text nodes.

import { chat } from "./api.js";
import { compare } from "./likeness.js";

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

export class Side {
  #list;
  #score;
  #held; // the request whose samples are here in full, or on their way
  #replaced = new AbortController();

  constructor(id) {
    this.#list = document.getElementById(id);
    this.#score = document.getElementById(`${id}-score`);
  }

  // Does nothing if it has these samples already. Throws an `ApiError` if it cannot get them.
  async fill(request, key, stopped) {
    if (this.#held === JSON.stringify(request)) return;
    this.#held = JSON.stringify(request);
    this.#replaced.abort();
    const { signal: replaced } = (this.#replaced = new AbortController());
    const samples = Array.from({ length: request.n }, () => element("p"));
    for (const sample of samples) sample.dir = "auto";
    this.#list.replaceChildren(...samples.map((sample) => element("li", sample)));
    this.#score.querySelector("small").textContent =
      `gamma ${request.gamma}, spread ${request.spread}`;
    this.#report("Writing…");
    try {
      for await (const choice of chat(request, key, AbortSignal.any([stopped, replaced]))) {
        samples[choice.index].append(choice.delta.content ?? "");
        samples[choice.index].classList.toggle("cut", choice.finish_reason === "length");
      }
    } catch (error) {
      if (replaced.aborted) return;
      this.#held = undefined;
      if (!samples.some((sample) => sample.textContent)) this.#list.replaceChildren();
      if (stopped.aborted) return this.#report("Stopped");
      this.#report(error.state);
      throw error;
    }
    const count = annotate(samples, request.messages[0].content);
    this.#report(`${count} of ${request.n} ${count === 1 ? "differs" : "differ"}`, count / request.n);
  }

  #report(text, share = 0) {
    this.#score.querySelector("[role=status]").textContent = text;
    this.#score.style.setProperty("--share", share);
  }
}

// Marks what the samples share, and returns how many of them are new.
function annotate(samples, prompt) {
  const texts = samples.map((sample) => sample.textContent);
  let count = 0;
  for (const [i, { like, spans }] of compare(texts, prompt).entries()) {
    const cuts = [0, ...spans.flat()];
    const pieces = cuts.map((start, k) => texts[i].slice(start, cuts[k + 1]));
    samples[i].replaceChildren(...pieces.map((text, k) => (k % 2 ? element("mark", text) : text)));
    if (!texts[i].trim()) samples[i].before(element("small", "empty"));
    else if (like >= 0) samples[i].before(element("small", `like ${like + 1}`));
    else count++;
  }
  return count;
}
