import { asCurl, asPython, chat, pairCard } from "./api.js";
import { vendi } from "./vendi.js";

const $ = (id) => document.getElementById(id);
const key = () => $("key").value.trim();
const running = new Map(); // a group's id -> its AbortController
const SLIDERS = ["gamma", "spread"];
let model;
let compared; // the request that the instruct's group shows

const request = () => ({
  model: model ?? "",
  messages: [{ role: "user", content: $("prompt").value }],
  n: $("n").valueAsNumber,
  max_tokens: $("tokens").valueAsNumber,
  temperature: $("temperature").valueAsNumber,
  gamma: $("gamma").valueAsNumber,
  spread: $("spread").valueAsNumber,
});
// Not NAME:instruct, which would also go without the server's default truncation.
const unmixed = () => ({ ...request(), gamma: 1, spread: 0 });

async function connect() {
  const card = await pairCard(key());
  const { instruct, base, settings } = card.conformative;
  for (const id of SLIDERS) if (!model && !$(id).dataset.moved) $(id).value = settings[id];
  model = card.id;
  $("gamma").disabled = !base;
  $("pair").textContent = base ? `${instruct}, alone and mixed with ${base}` : instruct;
  showRequest();
}

function showRequest() {
  const needsKey = !$("key-field").hidden;
  for (const id of SLIDERS) $(`${id}-value`).textContent = $(id).valueAsNumber.toFixed(2);
  $("curl").textContent = asCurl(request(), needsKey);
  $("python").textContent = asPython(request(), needsKey);
}

function showError(error) {
  if (error.name === "AbortError") return;
  $("error").textContent = error.message;
  if (error.status === 401) {
    $("error").textContent = key() ? "The server refused this key." : "Enter the server's API key.";
    $("key-field").hidden = false;
    $("key").focus();
    showRequest();
  }
}

// Model text only ever becomes text nodes.
async function fill(id, body) {
  running.get(id)?.abort();
  const controller = new AbortController();
  running.set(id, controller);
  const status = $(id).querySelector("[role=status]");
  const items = Array.from({ length: body.n }, () => document.createElement("li"));
  $(id).querySelector("ol").replaceChildren(...items);
  status.textContent = "Writing…";
  try {
    for await (const { index, delta } of chat(body, key(), controller.signal)) {
      items[index].append(delta.content ?? "");
    }
    const score = vendi(items.map((item) => item.textContent));
    status.textContent = `Vendi ${score.toFixed(2)} of ${body.n}`;
  } catch (error) {
    if (running.get(id) !== controller) return;
    status.textContent = "Stopped";
    showError(error);
  }
}

function fillMixed() {
  $("error").textContent = "";
  const settings = SLIDERS.map((id) => `${id} ${$(id).value}`);
  $("mixed-title").textContent = ["Conformative", ...settings].join(", ");
  fill("mixed", request());
}

const stop = () => running.forEach((controller) => controller.abort());

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  connect().then(() => {
    compared = JSON.stringify(unmixed());
    fill("instruct", unmixed());
    fillMixed();
  }, showError);
});
for (const id of SLIDERS) {
  $(id).addEventListener("change", () => {
    $(id).dataset.moved = true;
    if (compared === JSON.stringify(unmixed())) fillMixed();
    else if (compared) $("form").requestSubmit();
  });
}
$("form").addEventListener("input", showRequest);
$("stop").addEventListener("click", stop);
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") stop();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").requestSubmit();
});

for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", async () => {
    const code = $(button.dataset.copy);
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(code.textContent);
      $("copied").textContent = "Copied.";
    } catch {
      // Browsers keep the clipboard from pages that came over plain HTTP from another machine.
      $("copied").textContent = "Selected. Press Ctrl+C to copy.";
    }
  });
}

showRequest();
connect().catch(showError);
