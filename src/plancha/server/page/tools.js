// The tools of the server's MCP servers. A turn that uses them keeps the items of its responses.

import { element } from "./markdown.js";

const ofType = (turn, type) => (turn.items ?? []).filter((item) => item.type === type);

const answerTo = (turn, { id }) => ofType(turn, "mcp_approval_response").find((x) => x.approval_request_id === id);

export const isWaiting = (turn) => ofType(turn, "mcp_approval_request").some((each) => !answerTo(turn, each));

// An approval whose call has not come back is withdrawn, so that nothing runs without a new click.
export function withdrawApprovals(turn) {
  const made = ofType(turn, "mcp_call").map((call) => call.approval_request_id);
  turn.items &&= turn.items.filter((item) => !item.approve || made.includes(item.approval_request_id));
}

export function request(servers, system, turns) {
  const input = turns.flatMap(({ question, images = [], answer, items }) => {
    const content = [
      ...images.map((url) => ({ type: "input_image", image_url: url })), { type: "input_text", text: question },
    ];
    return [{ role: "user", content }, ...items ?? (answer ? [{ role: "assistant", content: answer }] : [])];
  });
  const tools = servers.map((label) => ({ type: "mcp", server_label: label, require_approval: "always" }));
  return { instructions: system.trim() ? system : undefined, input, tools, store: false };
}

// `decide` is given an approval's item. Without it, nothing can be decided any more.
export function views(turn, decide) {
  return ofType(turn, "mcp_approval_request").map((asked) => {
    const answer = answerTo(turn, asked);
    const call = ofType(turn, "mcp_call").find((each) => each.approval_request_id === asked.id);
    const button = (label, approve) => element("button", {
      onclick: () => decide({ type: "mcp_approval_response", approval_request_id: asked.id, approve }),
    }, [label]);
    const status = (text) => [element("em", {}, [text])];
    let ending = decide ? [button("Allow", true), button("Deny", false)] : status("Not run.");
    if (answer) ending = status(answer.approve ? "Running…" : "Denied.");
    if (call) ending = [element("pre", {}, [call.output ?? `Error: ${call.error.message ?? call.error.content[0].text}`])];
    const title = element("strong", {}, [`${asked.server_label}: ${asked.name}`]);
    return element("div", { className: "call" }, [title, element("pre", {}, [asked.arguments]), ...ending]);
  });
}

export function picker(labels, chosen, onchange) {
  return labels.map((label) => element("label", {}, [
    element("input", { type: "checkbox", value: label, checked: chosen.includes(label), onchange }), label,
  ]));
}
