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

// Each choice of a streamed chat. A stream that ends before its answer does is a failure.
export async function* chat(body, signal) {
  const response = await call("v1/chat/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Failure("The connection was lost before the answer ended.", 0);
    const frames = (rest + value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      if (!frame.startsWith("data: ")) continue;
      const { error, choices } = JSON.parse(frame.slice(6));
      if (error) throw new Failure(error.message, error.code);
      yield* choices;
    }
  }
}
