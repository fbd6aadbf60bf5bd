"""Ways to reshape a conversation, each for one thing that a chat template may not be able to show.

A repair leaves alone a conversation that lacks that thing. It changes messages where they stand,
so that the prompt of a growing conversation keeps its prefix.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from plancha.cooperation import checkpoint
from plancha.text.dialects import CallStyle
from plancha.text.messages import REASONING_KEYS, Normal
from plancha.text.tool_schemas import plain_tool


@dataclass
class Conversation:
    messages: list[Normal]
    tools: list[Mapping[str, Any]]
    variables: dict[str, Any]  # for the template
    style: CallStyle
    source: str  # the template's


Repair = Callable[[Conversation], None]
_INSTRUCTING = ("system", "developer")


def give_variables(chat: Conversation) -> None:
    """Some templates expect `tools` even when there are none, or FireFunction's variables."""
    now = chat.variables["strftime_now"]("%b %d %Y")
    usual = {"tools": [], "functions": _dump(chat.tools), "datetime": now}
    chat.variables = usual | chat.variables


def developer_as_system(chat: Conversation) -> None:
    for message in chat.messages:
        if message["role"] == "developer":
            message["role"] = "system"


def unknown_roles_as_user(chat: Conversation) -> None:
    unknown = {each["role"] for each in chat.messages} - {
        *_INSTRUCTING,
        "user",
        "assistant",
        "tool",
    }
    unknown = {role for role in unknown if f'"{role}"' not in chat.source.replace("'", '"')}
    for message in chat.messages:
        if (role := message["role"]) in unknown:
            message |= {"role": "user", "content": f"{role}: {message['content']}"}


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


def give_ids(chat: Conversation) -> None:
    for place, call in enumerate(_calls(chat)):
        call.setdefault("id", f"call{place:05}")
    for result, answered in _answers(chat):
        result.setdefault("tool_call_id", answered["id"] if answered else "unknown00")


def make_ids_distinct(chat: Conversation) -> None:
    """Some servers number each turn's calls from zero, and Command R shows an id only once."""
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
    """Mistral's templates accept only ids of nine letters and digits."""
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
            follows_calls = _has_calls(message)
        elif not follows_calls:
            _to_user(message)


def unmatched_results_as_user(chat: Conversation) -> None:
    for result, call in list(_answers(chat)):
        if not call:
            _to_user(result)


def spell_out_calls(chat: Conversation) -> None:
    """Write them as the model would have."""
    for message in chat.messages:
        functions = [call["function"] for call in message.pop("tool_calls", ())]
        if calls := [(each["name"], _dump(each["arguments"])) for each in functions]:
            message["content"] = f"{message['content']}\n{chat.style.write(calls)}".lstrip()


def results_as_user(chat: Conversation) -> None:
    """A run of results is one turn, together with a user's message that follows it."""
    turns: list[list[Normal]] = []
    follows_result = False
    for message in chat.messages:
        if is_result := message["role"] == "tool":
            _to_user(message)
        if not (follows_result and message["role"] == "user"):
            turns.append([])
        turns[-1].append(message)
        follows_result = is_result
    chat.messages = [_joined(turn, "\n") for turn in turns]


def merge_answers(chat: Conversation) -> None:
    _merge(chat, _is_answer)


def merge_assistant_turns(chat: Conversation) -> None:
    _merge(chat, lambda message: message["role"] == "assistant")


def text_before_calls(chat: Conversation) -> None:
    _part_text_from_calls(chat, len(chat.messages))


def text_before_finished_calls(chat: Conversation) -> None:
    """gpt-oss takes text beside calls for reasoning, and drops it once an answer follows."""
    answers = (at for at, each in enumerate(chat.messages) if _is_answer(each))
    _part_text_from_calls(chat, max(answers, default=0))


def one_call_a_turn(chat: Conversation) -> None:
    """Each call is followed by its own result."""
    results: dict[int, list[Normal]] = {}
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


def merge_opening_instructions(chat: Conversation) -> None:
    if count := _opening_instructions(chat):
        chat.messages[:count] = [_joined(chat.messages[:count])]


def later_instructions_as_user(chat: Conversation) -> None:
    _instructions_as_user(chat.messages[_opening_instructions(chat) :])


def instructions_as_user(chat: Conversation) -> None:
    _instructions_as_user(chat.messages)


def instructions_as_user_unless_asked(chat: Conversation) -> None:
    """Mistral Nemo shows them only in a user's message that ends the conversation."""
    if chat.messages[-1]["role"] != "user":
        instructions_as_user(chat)


def give_question(chat: Conversation) -> None:
    if all(message["role"] != "user" for message in chat.messages):
        chat.messages.insert(_opening_instructions(chat), {"role": "user", "content": ""})


def start_with_user(chat: Conversation) -> None:
    count = _opening_instructions(chat)
    if count < len(chat.messages) and chat.messages[count]["role"] != "user":
        chat.messages.insert(count, {"role": "user", "content": ""})


def merge_user_turns(chat: Conversation) -> None:
    _merge(chat, lambda message: message["role"] == "user")


def take_turns(chat: Conversation) -> None:
    """Add empty turns for templates that want roles to alternate, calls and results apart."""
    turns, last = [], "assistant"
    for message in chat.messages:
        if (role := message["role"]) == "user" or _is_answer(message):
            if role == last:
                turns.append({"role": "assistant" if role == "user" else "user", "content": ""})
            last = role
        turns.append(message)
    chat.messages = turns


def fill_empty_turns(chat: Conversation) -> None:
    for message in chat.messages:
        if not (message["content"] or _has_calls(message)):
            message["content"] = " "


def give_reasoning(chat: Conversation) -> None:
    for message in chat.messages:
        if message["role"] == "assistant":
            message.setdefault("reasoning_content", "")


def break_markers(chat: Conversation) -> None:
    """gpt-oss's template refuses a message that quotes its markers."""
    for message in chat.messages:
        for key in message.keys() & {"content", "thinking", *REASONING_KEYS}:
            message[key] = str(message[key]).replace("<|", "< |")


def arguments_as_text(chat: Conversation) -> None:
    for function in (call["function"] for call in _calls(chat)):
        if not isinstance(function["arguments"], str):
            function["arguments"] = _dump(function["arguments"])


def null_beside_calls(chat: Conversation) -> None:
    for message in filter(_has_calls, chat.messages):
        message["content"] = message["content"] or None


def content_as_parts(chat: Conversation) -> None:
    for message in chat.messages:
        if message["content"] is not None:
            message["content"] = [{"type": "text", "text": message["content"]}]


# Those that make a kind of message come before those that mend that kind.
_IN_ORDER: tuple[Repair, ...] = (
    developer_as_system,
    unknown_roles_as_user,
    plain_schemas,
    describe_tools,
    give_variables,
    give_ids,
    make_ids_distinct,
    shorten_ids,
    name_results,
    wrap_odd_arguments,
    spell_out_calls,
    results_as_user,
    merge_opening_instructions,
    later_instructions_as_user,
    instructions_as_user,
    stray_results_as_user,
    unmatched_results_as_user,
    instructions_as_user_unless_asked,
    merge_answers,
    merge_assistant_turns,
    text_before_calls,
    text_before_finished_calls,
    one_call_a_turn,
    give_question,
    start_with_user,
    merge_user_turns,
    take_turns,
    fill_empty_turns,
    give_reasoning,
    break_markers,
    arguments_as_text,
    null_beside_calls,
    content_as_parts,
)


def apply(chat: Conversation, needed: Set[Repair]) -> None:
    for before, message in pairwise(chat.messages):
        if message["role"] == "function" and (_has_calls(before) or before["role"] == "tool"):
            message["role"] = "tool"  # its name since OpenAI allowed several calls
    if chat.style.trigger == "[TOOL_CALLS]":  # the models know no other ids either
        needed = needed | {shorten_ids}
    for repair in _IN_ORDER:
        if repair in needed:
            checkpoint()
            repair(chat)


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _has_calls(message: Normal) -> bool:
    return "tool_calls" in message


def _is_answer(message: Normal) -> bool:
    return message["role"] == "assistant" and not _has_calls(message)


def _calls(chat: Conversation) -> list[Normal]:
    return [call for message in chat.messages for call in message.get("tool_calls", ())]


def _answers(chat: Conversation) -> Iterator[tuple[Normal, Normal | None]]:
    """Each result, with the call that it answers if that is in the turn just before."""
    by_id: dict[str | None, Normal] = {}
    in_order: Iterator[Normal] = iter(())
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


def _to_user(result: Normal) -> None:
    text = f"<tool_response>\n{result['content']}\n</tool_response>"
    result.clear()
    result |= {"role": "user", "content": text}


def _opening_instructions(chat: Conversation) -> int:
    others = (at for at, each in enumerate(chat.messages) if each["role"] not in _INSTRUCTING)
    return next(others, len(chat.messages))


def _instructions_as_user(messages: list[Normal]) -> None:
    for message in messages:
        if message["role"] in _INSTRUCTING:
            message["role"] = "user"


def _part_text_from_calls(chat: Conversation, count: int) -> None:
    turns = []
    for message in chat.messages[:count]:
        if _has_calls(message) and message["content"]:
            turns.append({"role": "assistant", "content": message["content"]})
            message["content"] = ""
        turns.append(message)
    chat.messages[:count] = turns


def _merge(chat: Conversation, is_joined: Callable[[Normal], bool]) -> None:
    runs = groupby(chat.messages, lambda each: is_joined(each) or id(each))
    chat.messages = [_joined(list(run)) for _, run in runs]


def _joined(messages: list[Normal], gap: str = "\n\n") -> Normal:
    joined = messages[0].copy()
    for key in ("content", *REASONING_KEYS):
        if texts := [each[key] for each in messages if each.get(key)]:
            joined[key] = gap.join(texts)
    if calls := [call for each in messages for call in each.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined
