"""Repairs of a conversation's tools, calls and results, for templates that cannot show them."""

import hashlib
import json
from collections.abc import Iterator, Mapping

from plancha.text.conversation import Conversation, has_calls, is_answer, joined
from plancha.text.messages import Turn
from plancha.text.tool_schemas import plain_tool


def plain_schemas(chat: Conversation) -> None:
    chat.tools = list(map(plain_tool, chat.tools))


def describe_tools(chat: Conversation) -> None:
    if not chat.tools:
        return
    listing = "\n".join(map(_dump, chat.tools))
    example = chat.style.write([("FUNCTION", '{"PARAMETER": "VALUE"}')])
    text = f"You can call these functions:\n<tools>\n{listing}\n</tools>\n"
    text += f"To call one, write:\n{example}"
    if chat.messages[0]["role"] == "system":
        chat.messages[0]["content"] += f"\n\n{text}"
    else:
        chat.messages.insert(0, {"role": "system", "content": text})
    chat.tools = []


def give_variables(chat: Conversation) -> None:
    """Set the variables that some templates require: `tools`, and those of FireFunction."""
    now = chat.variables["strftime_now"]("%b %d %Y")
    usual = {"tools": [], "functions": _dump(chat.tools), "datetime": now}
    chat.variables = usual | chat.variables


def give_ids(chat: Conversation) -> None:
    for place, call in enumerate(_calls(chat)):
        call.setdefault("id", f"call{place:05}")
    for result, answered in _answers(chat):
        result.setdefault("tool_call_id", answered["id"] if answered else "unknown00")


def make_ids_distinct(chat: Conversation) -> None:
    """Rename repeated ids: some servers restart them each turn, and Command R shows each once."""
    answers, seen = list(_answers(chat)), set()
    holders = [(call, "id") for call in _calls(chat)]
    holders += [(result, "tool_call_id") for result, call in answers if not call]
    for place, (holder, key) in enumerate(holders):
        if holder.get(key) in seen:
            holder[key] = f"again{place:04}"
        seen.add(holder.get(key))
    for result, call in answers:
        if call and "id" in call:
            result["tool_call_id"] = call["id"]


def shorten_ids(chat: Conversation) -> None:
    """Make each id nine letters and digits, which is all that Mistral's templates accept."""
    for holder in [*chat.messages, *_calls(chat)]:
        for key in holder.keys() & {"id", "tool_call_id"}:
            if not (len(old := str(holder[key])) == 9 and old.isalnum()):
                holder[key] = hashlib.sha256(ascii(old).encode()).hexdigest()[:9]


def name_results(chat: Conversation) -> None:
    for result, call in _answers(chat):
        result.setdefault("name", call["function"]["name"] if call else "unknown")


def wrap_odd_arguments(chat: Conversation) -> None:
    for function in (call["function"] for call in _calls(chat)):
        if not isinstance(function["arguments"], Mapping):
            function["arguments"] = {"arguments": function["arguments"]}


def stray_results_as_user(chat: Conversation) -> None:
    follows_calls = False
    for message in chat.messages:
        if message["role"] != "tool":
            follows_calls = has_calls(message)
        elif not follows_calls:
            _to_user(message)


def unmatched_results_as_user(chat: Conversation) -> None:
    for result, call in list(_answers(chat)):
        if not call:
            _to_user(result)


def spell_out_calls(chat: Conversation) -> None:
    """Write the calls into the assistant's text, as the model would have."""
    for message in chat.messages:
        functions = [call["function"] for call in message.pop("tool_calls", ())]
        if calls := [(each["name"], _dump(each["arguments"])) for each in functions]:
            message["content"] = f"{message['content']}\n{chat.style.write(calls)}".lstrip()


def results_as_user(chat: Conversation) -> None:
    """Make each run of results one user turn, joined with a user's message that follows it."""
    turns: list[list[Turn]] = []
    follows_result = False
    for message in chat.messages:
        if is_result := message["role"] == "tool":
            _to_user(message)
        if not (follows_result and message["role"] == "user"):
            turns.append([])
        turns[-1].append(message)
        follows_result = is_result
    chat.messages = [joined(turn, "\n") for turn in turns]


def text_before_calls(chat: Conversation) -> None:
    _part_text_from_calls(chat, len(chat.messages))


def text_before_finished_calls(chat: Conversation) -> None:
    """Give text beside answered calls its own turn, or gpt-oss would drop it as reasoning."""
    answers = (at for at, each in enumerate(chat.messages) if is_answer(each))
    _part_text_from_calls(chat, max(answers, default=0))


def one_call_a_turn(chat: Conversation) -> None:
    """Split parallel calls into a turn for each, followed by its own result."""
    results: dict[int, list[Turn]] = {}
    for result, call in _answers(chat):
        if call:
            results.setdefault(id(call), []).append(result)
    turns, moved = [], set()
    for message in chat.messages:
        if len(calls := message.get("tool_calls", ())) > 1:
            for call in calls:
                own = results.get(id(call), [])
                turns += [message | {"tool_calls": [call]}, *own]
                moved |= set(map(id, own))
                message = {"role": "assistant", "content": ""}
        elif id(message) not in moved:
            turns.append(message)
    chat.messages = turns


def arguments_as_text(chat: Conversation) -> None:
    for function in (call["function"] for call in _calls(chat)):
        if not isinstance(function["arguments"], str):
            function["arguments"] = _dump(function["arguments"])


def null_beside_calls(chat: Conversation) -> None:
    for message in filter(has_calls, chat.messages):
        message["content"] = message["content"] or None


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _calls(chat: Conversation) -> list[Turn]:
    return [call for message in chat.messages for call in message.get("tool_calls", ())]


def _answers(chat: Conversation) -> Iterator[tuple[Turn, Turn | None]]:
    """Each result, with the call that it answers if that is in the turn just before."""
    by_id: dict[str | None, Turn] = {}
    in_order: Iterator[Turn] = iter(())
    is_by_id = False
    for message in chat.messages:
        if message["role"] != "tool":
            calls = message.get("tool_calls", ())
            by_id, in_order = {call.get("id"): call for call in calls}, iter(calls)
            is_by_id = len(by_id) == len(calls) and None not in by_id
        elif is_by_id and "tool_call_id" in message:
            yield message, by_id.pop(message["tool_call_id"], None)
        else:
            yield message, next(in_order, None)


def _to_user(result: Turn) -> None:
    text = f"<tool_response>\n{result['content']}\n</tool_response>"
    result.clear()
    result |= {"role": "user", "content": text}


def _part_text_from_calls(chat: Conversation, count: int) -> None:
    turns = []
    for message in chat.messages[:count]:
        if has_calls(message) and message["content"]:
            turns.append({"role": "assistant", "content": message["content"]})
            message["content"] = ""
        turns.append(message)
    chat.messages[:count] = turns
