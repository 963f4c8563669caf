// The server's API, and the same request as code to paste.

const ROOT = new URL("../v1/", location.href); // relative, so that a proxy's prefix is kept

// `state` names the failure in a word or two. The server's `status` and `param` may be missing.
class ApiError extends Error {
  constructor(state, message, { status, param } = {}) {
    super(message);
    Object.assign(this, { state, status, param });
  }
}

function refusal(status, { message = `The server answered ${status}.`, param } = {}) {
  if (status === 429) {
    return new ApiError("Server busy", "The server's queue is full. Try again in a moment.");
  }
  const plain = message.replace(/^\w+: | \(parameter=.*\)$/g, ""); // These repeat `param`.
  const sentence = plain.replace(/^./, (first) => first.toUpperCase());
  return new ApiError(status < 500 ? "Refused" : "Failed", sentence, { status, param });
}

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(new URL(path, ROOT), { ...options, headers }).catch(() => {
    throw new ApiError("No connection", "The server does not answer. Check that it is running.");
  });
  if (response.ok) return response;
  throw refusal(response.status, (await response.json().catch(() => ({}))).error);
}

export async function pairCard(key) {
  return (await (await call("models", key)).json()).data[0];
}

// Yields each streamed choice.
export async function* chat(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await call("chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done || signal.aborted) {
      throw new ApiError("Cut off", "The connection broke before the samples ended. Try again.");
    }
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw refusal(chunk.error.code, chunk.error);
      yield* chunk.choices;
    }
  }
}

// Both name the key's variable, so that what is pasted elsewhere holds no secret.
export function asCurl(request, needsKey) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quote(`${ROOT}chat/completions`)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? ['-H "Authorization: Bearer $VLLM_API_KEY"'] : []),
    `-d ${quote(JSON.stringify(request))}`,
  ].join(" \\\n  ");
}

export function asPython({ gamma, spread, ...standard }, needsKey) {
  const fields = Object.entries({ ...standard, extra_body: { gamma, spread } });
  const key = needsKey ? 'os.environ["VLLM_API_KEY"]' : '"unused"';
  return [
    ...(needsKey ? ["import os"] : []),
    "from openai import OpenAI\n",
    `client = OpenAI(base_url=${JSON.stringify(ROOT)}, api_key=${key})`,
    "reply = client.chat.completions.create(",
    ...fields.map(([name, value]) => `    ${name}=${JSON.stringify(value)},`),
    ")",
    "for choice in reply.choices:",
    '    print(choice.message.content, end="\\n\\n")',
  ].join("\n");
}
