// The conversation. What is on the screen is what the model is sent, but for turns marked as forgotten.

import * as api from "./api.js";
import * as history from "./history.js";
import { element, markdown } from "./markdown.js";
import * as pictures from "./pictures.js";
import { watch } from "./plots.js";
import * as tools from "./tools.js";

const POLL_MS = 2000, DRAW_MS = 50, SAVE_MS = 1000, NEAR_END_PX = 40;

const $ = (selector) => document.querySelector(selector);
const log = $("#log");

let state = history.load();
let answering = null;  // what stops the answer that is coming
let follows = true;  // whether the conversation keeps its end in view
let attached = [];  // the images for the next message
let trouble = "", isUnsaved = false;

function save() {
  isUnsaved = !history.save(state);
  showNotice();
}

function showNotice() {
  $("#notice").textContent = trouble || (isUnsaved ? "This browser is not keeping the chat." : "");
  $("#notice").hidden = !$("#notice").textContent;
}

function show() {
  $("#system").value = state.system;
  $("#temperature").value = state.temperature;
  log.replaceChildren(...state.turns.map(viewOf));
  follow();
}

function follow() {
  if (follows) log.scrollTop = log.scrollHeight;
}

function viewOf(turn) {
  const view = element("div", { className: `turn ${turn.isForgotten ? "forgotten" : ""}` }, [
    element("div", { className: "pictures" }, (turn.images ?? []).map(pictures.thumbnail)),
    element("div", { className: "user" }, [turn.question]),
    element("details", {}, [element("summary", {}, ["Reasoning"]), element("div", { className: "reasoning" })]),
    element("div", { className: "calls" }),
    element("div", { className: "assistant" }),
  ]);
  fill(view, turn);
  showCalls(view, turn);
  if (turn.note) view.append(element("p", { className: "note" }, [turn.note]));
  if (turn.isForgotten) view.append(element("p", { className: "note" }, ["The model no longer sees this."]));
  if (turn.error) view.append(errorView(turn));
  return view;
}

// Blocks that have not changed stay, so that a selection or a button in one goes on working.
function fill(view, turn) {
  view.querySelector("details").hidden = !turn.reasoning;
  view.querySelector(".reasoning").textContent = turn.reasoning;
  const answer = view.querySelector(".assistant"), fresh = markdown(turn.answer);
  let kept = 0;
  while (kept < fresh.length && fresh[kept].isEqualNode(answer.children[kept] ?? null)) kept++;
  while (answer.children.length > kept) answer.lastChild.remove();
  for (const block of fresh.slice(kept)) answer.append(block);
}

function showCalls(view, turn) {
  const decide = (approval) => {
    turn.items.push(approval);
    save();
    if (tools.isWaiting(turn)) show();
    else answerLast();
  };
  const canDecide = !answering && turn === state.turns.at(-1) && chosenServers().length;
  view.querySelector(".calls").replaceChildren(...tools.views(turn, canDecide ? decide : null));
}

const chosenServers = () => [...document.querySelectorAll("#tools :checked")].map((box) => box.value);

function errorView(turn) {
  const button = (label, onclick) => element("button", { onclick }, [label]);
  const buttons = [];
  if (turn === state.turns.at(-1)) {
    const canForget = turn.isTooLong && remembered().length > 1;
    if (canForget) buttons.push(button("Forget the oldest and try again", forgetOldest));
    if (!turn.isTooLong) buttons.push(button("Try again", answerLast));
    buttons.push(button("Edit", takeBack));
  }
  return element("div", { className: "error" }, [element("p", {}, [turn.error]), ...buttons]);
}

function remembered() {
  return state.turns.filter((turn) => !turn.isForgotten);
}

function forgetOldest() {
  const earlier = remembered().slice(0, -1);
  for (const turn of earlier.slice(0, Math.ceil(earlier.length / 2))) turn.isForgotten = true;
  answerLast();
}

function takeBack() {
  const { question, images = [] } = state.turns.pop();
  $("#message").value = [question, $("#message").value].filter(Boolean).join("\n");
  setAttached([...images, ...attached]);
  save();
  show();
  $("#message").focus();
}

function setAttached(images) {
  attached = images;
  $("#attached").replaceChildren(...images.map((url, at) => element(
    "button", { title: "Remove", onclick: () => setAttached(attached.toSpliced(at, 1)) }, [pictures.thumbnail(url)],
  )));
}

async function attach(files) {
  for (const file of files) {
    try {
      const url = await pictures.read(file);
      setAttached([...attached, url]);
    } catch {
      $("#attached").append(element("p", { className: "note" }, [`${file.name} is not an image that this browser can read.`]));
    }
  }
}

function stream(signal) {
  const temperature = state.temperature === "" ? undefined : +state.temperature;
  const settings = { model: $("#model").value || undefined, temperature }, servers = chosenServers();
  if (servers.length) return api.respond({ ...settings, ...tools.request(servers, state.system, remembered()) }, signal);
  const messages = state.system.trim() ? [{ role: "system", content: state.system }] : [];
  for (const { question, images, answer } of remembered()) {
    messages.push({ role: "user", content: pictures.content(question, images) });
    if (answer) messages.push({ role: "assistant", content: answer });
  }
  return api.chat({ ...settings, messages }, signal);
}

function explain(error) {
  if (error.status === 401) return "The server needs its API key. Enter it above, and try again.";
  if (error.status === 404) return "The server no longer has that model. Try again with the one above.";
  if (!isTooLong(error)) return error.message;
  const cause = remembered().length > 1 ? "The chat has outgrown" : "That message is too long for";
  return `${cause} the model's context. ${error.message}.`;
}

const isTooLong = (error) => error.message.includes("maximum context length");

async function answerLast() {
  if (answering) return;
  const { signal } = (answering = new AbortController()), { question, images, ...last } = state.turns.pop();
  // A turn that has used tools goes on from where it was, as their calls cannot be taken back.
  const { answer = "", reasoning = "", items } = last.items?.length && chosenServers().length ? last : {};
  // If the page closes now, this is how the turn is found.
  const turn = { question, images, answer, reasoning, items, error: "The answer was interrupted." };
  state.turns.push(turn);
  save();
  follows = true;
  show();
  const view = log.lastChild;
  view.querySelector(".error").remove();
  view.querySelector(".assistant").ariaBusy = true;
  setBusy(true);
  const timers = [setInterval(() => (fill(view, turn), follow()), DRAW_MS), setInterval(save, SAVE_MS)];
  try {
    for await (const { delta, finish_reason } of stream(signal)) {
      turn.reasoning += delta.reasoning ?? "";
      turn.answer += delta.content ?? "";
      if (delta.item) {
        (turn.items ??= []).push(delta.item);
        if (delta.item.type === "message") turn.answer += "\n\n";
        showCalls(view, turn);
      }
      if (finish_reason === "length") turn.note = "Cut off at the token limit.";
    }
    delete turn.error;
  } catch (error) {
    if (signal.aborted) Object.assign(turn, { error: undefined, note: "Stopped." });
    else Object.assign(turn, { error: explain(error), isTooLong: isTooLong(error) });
    await listModels();
  }
  timers.forEach(clearInterval);
  tools.withdrawApprovals(turn);
  answering = null;
  setBusy(false);
  const finished = viewOf(turn);
  finished.querySelector("details").open = view.querySelector("details").open;
  view.replaceWith(finished);
  follow();
  save();
}

// Stop is a button of its own, so that a second click on Send cannot land on it.
function setBusy(isBusy) {
  $("#send").disabled = isBusy;
  $("#stop").hidden = !isBusy;
}

async function listModels() {
  try {
    const response = await api.call("v1/models", null, AbortSignal.timeout(5 * POLL_MS));
    const cards = (await response.json()).data.filter((card) => card.can_generate !== false);
    const names = cards.map((card) => card.id), picker = $("#model");
    if (names.join("\n") !== [...picker.options].map((option) => option.value).join("\n")) {
      picker.replaceChildren(...names.map((name) => new Option(name, name)));
      if (names.includes(state.model)) picker.value = state.model;
    }
    picker.hidden = !names.length;
    await listServers();
    $("#login").hidden = true;
    trouble = names.length ? "" : "This server has no model that can chat.";
  } catch (error) {
    const needsKey = error.status === 401, isNew = needsKey && $("#login").hidden;
    if (needsKey) $("#login").hidden = false;
    if (isNew) $("#key").focus();
    $("#key-advice").textContent =
      api.hasKey() ? "The server did not accept that key." : "This server needs an API key.";
    trouble = needsKey ? "" : `${error.status ? error.message : api.UNREACHABLE} The page keeps trying.`;
  }
  showNotice();
}

// They change only when the server starts, or with the key.
async function listServers() {
  const labels = (await (await api.call("v1/mcp_servers")).json()).data, boxes = $("#tools div");
  if (labels.join() === [...boxes.children].map((each) => each.textContent).join()) return;
  boxes.replaceChildren(...tools.picker(labels, state.servers ?? [], () => {
    state.servers = chosenServers();
    save();
    if (!answering) show();
  }));
  $("#tools").hidden = !labels.length;
  if (!answering) show();
}

async function poll() {
  if (!document.hidden) await listModels();
  setTimeout(poll, POLL_MS);
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  const question = $("#message").value.trim();
  if (answering || !question) return;
  $("#message").value = "";
  state.turns.forEach(tools.withdrawApprovals);
  state.turns.push({ question, images: attached.length ? attached : undefined });
  setAttached([]);
  answerLast();
};
$("#attach").onclick = () => $("#files").click();
$("#files").onchange = ({ target }) => attach([...target.files]).then(() => (target.value = ""));
$("#message").onpaste = ({ clipboardData }) => attach([...clipboardData.files]);
$("#message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};
$("#stop").onclick = () => answering?.abort();
$("#clear").onclick = () => {
  answering?.abort();
  state.turns = [];
  save();
  show();
};
$("#login").onsubmit = (event) => {
  event.preventDefault();
  api.setKey($("#key").value.trim());
  listModels();
};
$("#toggle").onclick = ({ target }) => (target.ariaExpanded = target.ariaExpanded === "false");
for (const name of ["model", "system", "temperature"]) {
  $(`#${name}`).oninput = ({ target }) => {
    state[name] = target.value;
    save();
  };
}
// Only a reader's scrolling up ends the following. The log also scrolls as it grows and shrinks.
let lastTop = 0;
log.onscroll = () => {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
  follows = isAtEnd || (follows && log.scrollTop >= lastTop);
  lastTop = log.scrollTop;
};
new ResizeObserver(follow).observe(log);
addEventListener("pagehide", () => answering && save());
history.onChangeElsewhere(() => {
  if (answering) return;
  state = history.load();
  show();
});

show();
listModels().then(() => setTimeout(poll, POLL_MS));
watch();
