// The conversation and its settings, kept in the browser.
//
// Version 1 is {version, model, system, temperature, servers, turns}. A turn has a question, an answer
// and reasoning, and perhaps `images` (data: URLs), `note`, `error`, `isTooLong`, `isForgotten`
// and `items` (of Responses, if it has used tools).

const NAME = "plancha.chat", VERSION = 1;

let isFromLaterRelease = false;

export function load() {
  const blank = { version: VERSION, model: "", system: "", temperature: "", turns: [] };
  try {
    const stored = JSON.parse(localStorage.getItem(NAME));
    isFromLaterRelease = stored.version > VERSION;
    if (stored.version === VERSION && stored.turns.every(isTurn)) return { ...blank, ...stored };
  } catch { /* there is none, or storage is blocked */ }
  return blank;
}

// Returns whether it could.
export function save(state) {
  if (isFromLaterRelease) return false;
  try {
    localStorage.setItem(NAME, JSON.stringify(state));
    return true;
  } catch {
    return false;
  }
}

// Tabs share one conversation, or each would write over the other's.
export function onChangeElsewhere(listener) {
  addEventListener("storage", (event) => event.key === NAME && listener());
}

function isTurn(turn) {
  return ["question", "answer", "reasoning"].every((name) => typeof turn[name] === "string");
}
