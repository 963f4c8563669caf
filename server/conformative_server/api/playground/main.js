import { asCurl, asPython, pairCard } from "./api.js";
import { check, complain } from "./fields.js";
import { OPENING_WORDS, PHRASE_WORDS } from "./likeness.js";
import { Side } from "./side.js";

const SLIDERS = ["gamma", "spread"];
const FIELD_OF_PARAM = { input_text: "prompt", input_tokens: "prompt", messages: "prompt" };
const CODE = { curl: asCurl, python: asPython };
const COPIED_MS = 3000;

const $ = (id) => document.getElementById(id);
const key = () => $("key").value.trim();
const [instruct, mixed] = [new Side("instruct"), new Side("mixed")];
let model; // unknown until the server has answered
let seed; // of the last Generate. Both sides share it, so that only the settings set them apart.
let stopper = new AbortController();

const request = () => ({
  model,
  messages: [{ role: "user", content: $("prompt").value }],
  n: $("n").valueAsNumber,
  max_tokens: $("max_tokens").valueAsNumber,
  temperature: $("temperature").valueAsNumber,
  gamma: $("gamma").valueAsNumber,
  spread: $("spread").valueAsNumber,
});

async function connect() {
  const card = await pairCard(key());
  const { instruct, base, settings } = card.conformative;
  const start = base ? settings : { ...settings, spread: 1 }; // or else the sides would be the same
  for (const id of SLIDERS) if (!$(id).dataset.moved) $(id).value = start[id];
  model = card.id;
  if (!base) Object.assign($("gamma"), { value: 1, disabled: true });
  $("max_tokens").max = card.max_model_len;
  $("pair").textContent = base ? `${instruct}, alone and mixed with its base ${base}` : instruct;
  refresh();
}

// Brings all that depends on the form up to date, and returns the first wrong field.
function refresh() {
  const wrong = check($("form"));
  const missing = wrong ? "Correct the marked field first." : !model && "Not connected yet.";
  for (const id of SLIDERS) $(`${id}-value`).textContent = $(id).valueAsNumber.toFixed(2);
  for (const [id, write] of Object.entries(CODE)) {
    $(id).textContent = missing || write(request(), !$("key-field").hidden);
    $(`copy-${id}`).disabled = Boolean(missing);
  }
  $("error").textContent = "";
  return wrong;
}

function showError({ message, status, param }) {
  const field = $("form").elements[FIELD_OF_PARAM[param] ?? param];
  if (status === 401) {
    $("key-field").hidden = false;
    complain($("key"), key() ? "The server refused this key." : "Enter the server's API key.");
    $("key").focus();
  } else if (field) complain(field, message);
  else $("error").textContent = message;
}

async function sample() {
  const { signal } = stopper; // taken now, so that a Stop while connecting counts
  if (!model && $("key").validity.valid) await connect();
  const wrong = refresh();
  if (wrong) return wrong.focus();
  const body = { ...request(), seed };
  // Not NAME:instruct, which would also go without the server's default truncation.
  instruct.fill({ ...body, gamma: 1, spread: 0 }, key(), signal).catch(showError);
  mixed.fill(body, key(), signal).catch(showError);
}

function stop() {
  stopper.abort();
  stopper = new AbortController();
}

async function copy(button, code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // Browsers keep the clipboard from pages that came over plain HTTP from another machine.
    getSelection().selectAllChildren(code);
    button.textContent = "Selected: press Ctrl+C";
  }
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  [seed] = crypto.getRandomValues(new Uint32Array(1));
  sample().catch(showError);
});
$("form").addEventListener("input", refresh);
$("key").addEventListener("change", () => model ?? connect().catch(showError));
$("stop").addEventListener("click", stop);
for (const id of SLIDERS) {
  $(id).addEventListener("change", () => {
    $(id).dataset.moved = true;
    if (seed !== undefined) sample().catch(showError);
  });
}
for (const id of Object.keys(CODE)) {
  $(`copy-${id}`).addEventListener("click", (event) => copy(event.currentTarget, $(id)));
}
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") stop();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").requestSubmit();
});

$("phrase-words").textContent = PHRASE_WORDS;
$("opening-words").textContent = OPENING_WORDS;
refresh();
connect().catch(showError);
