// Calls to the server. Paths are relative, so that the page works behind a proxy's prefix.

export const UNREACHABLE = "The server is not answering.";

export class Failure extends Error {
  // The status is 0 if the server could not be reached.
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// A key lasts as long as its tab, so that it is not left on the disk.
let key = "";
try { key = sessionStorage.getItem("plancha.key") ?? ""; } catch { /* storage is blocked */ }

export const hasKey = () => Boolean(key);

export function setKey(text) {
  key = text;
  try { sessionStorage.setItem("plancha.key", key); } catch { /* it lasts until a reload */ }
}

export async function call(path, body, signal) {
  if (!/^[\x20-\x7e]*$/.test(key)) throw new Failure("A header cannot hold that key.", 401);
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const request = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { ...request, headers, signal }).catch(() => {
    throw new Failure(UNREACHABLE, 0);
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new Failure(error?.message ?? `The server answered ${response.status}.`, response.status);
}

// Each event of a stream. Its reader stops at the last one, so to run out of them is a failure.
async function* events(path, body, signal) {
  const response = await call(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Failure("The connection was lost before the answer ended.", 0);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
    }
  }
}

// Each choice of a streamed chat.
export async function* chat(body, signal) {
  for await (const { error, choices } of events("v1/chat/completions", body, signal)) {
    if (error) throw new Failure(error.message, error.code);
    yield* choices;
  }
}

// A streamed response, in the shape of a chat's choices. Each finished item is in a delta too.
export async function* respond(body, signal) {
  for await (const { type, delta, item, response } of events("v1/responses", body, signal)) {
    if (type === "response.output_text.delta") yield { delta: { content: delta } };
    if (type === "response.reasoning_text.delta") yield { delta: { reasoning: delta } };
    if (type === "response.output_item.done") yield { delta: { item } };
    if (type === "response.failed") throw new Failure(response.error.message, 424);
    if (type === "response.incomplete") yield { delta: {}, finish_reason: "length" };
    if (type === "response.incomplete" || type === "response.completed") return;
  }
}
