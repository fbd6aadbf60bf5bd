"""Learning what a chat template cannot show, by trying it on small conversations."""

import json
import re
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from plancha.text import call_repairs, turn_repairs
from plancha.text.conversation import Repair
from plancha.text.messages import Turn

# Gives no text if the template fails.
Trial = Callable[[Sequence[Turn], Set[Repair]], str]

# Words that the prompt must have, if a probe has them.
_SENTINEL = re.compile(r"zq[a-z]+")


def say(role: str, word: str, **fields: Any) -> Turn:
    return {"role": role, "content": word and f"zq{word}", **fields}


def call(name: str, arguments: object, id_: str | None = None) -> Turn:
    return {"id": id_, "function": {"name": f"zq{name}", "arguments": arguments}}


def calling(*calls: Turn, word: str = "") -> Turn:
    return say("assistant", word, tool_calls=list(calls))


def _tool(name: str) -> Mapping[str, Any]:
    kinds = {"zqkey": "string", "zqnumber": "integer"}
    properties = {key: {"type": kind, "description": "A value."} for key, kind in kinds.items()}
    schema = {"type": "object", "properties": properties, "required": ["zqkey"]}
    function = {"name": f"zq{name}", "description": "Does it.", "parameters": schema}
    return {"type": "function", "function": function}


TOOLS = [_tool("first"), _tool("second")]
IDS = ("idnumber1", "idnumber2")
ASK, ANSWER, AGAIN = say("user", "ask"), say("assistant", "answer"), say("user", "again")
_SYSTEM, _NOTE = say("system", "system"), say("system", "note")
_FIRST = call("first", {"zqkey": "zqone"}, IDS[0])
_SECOND = call("second", {"zqkey": "zqtwo"}, IDS[1])
_RESULT = say("tool", "result", tool_call_id=IDS[0], name="zqfirst")
_OTHER_RESULT = say("tool", "other", tool_call_id=IDS[1], name="zqsecond")
_CALLED = [ASK, calling(_FIRST), _RESULT]
_CALLED_BOTH = [ASK, calling(_FIRST, _SECOND), _RESULT, _OTHER_RESULT]
_TALKED = [ASK, calling(_FIRST, word="aside"), _RESULT]


def _round(first: Turn, **fields: Any) -> list[Turn]:
    return [ASK, calling(first), _RESULT | fields]


# Where templates can do nothing better, calls and results are the text of ordinary turns.
AS_TEXT: set[Repair] = {call_repairs.spell_out_calls, call_repairs.results_as_user}

# A conversation, and the repairs to try in turn if some of it is lost.
_Probe = tuple[list[Turn], list[set[Repair]]]
_TURNS: list[_Probe] = [
    ([ASK, ANSWER, AGAIN], [{turn_repairs.give_reasoning}]),
    ([ASK, AGAIN], [{turn_repairs.merge_user_turns}]),
    ([ASK, ANSWER, say("assistant", "more"), AGAIN], [{turn_repairs.merge_answers}]),
    ([ASK, say("assistant", ""), AGAIN], [{turn_repairs.fill_empty_turns}]),
    ([say("user", ""), ANSWER, AGAIN], [{turn_repairs.fill_empty_turns}]),
    ([ANSWER, ASK], [{turn_repairs.start_with_user}]),
    ([_SYSTEM, ASK], [{turn_repairs.instructions_as_user}]),
    ([_SYSTEM, _NOTE, ASK], [{turn_repairs.merge_opening_instructions}]),
    ([_SYSTEM, ASK, ANSWER, _NOTE, AGAIN], [{turn_repairs.later_instructions_as_user}]),
    ([_SYSTEM, ASK, _NOTE], [{turn_repairs.later_instructions_as_user}]),
    ([ASK, _NOTE, ANSWER, AGAIN], [{turn_repairs.later_instructions_as_user}]),
    ([_SYSTEM, ASK, ANSWER], [{turn_repairs.instructions_as_user_unless_asked}]),
    ([_SYSTEM], [{turn_repairs.give_question}]),
    ([_SYSTEM, ANSWER, ASK], [{turn_repairs.start_with_user}]),
    ([ASK, say("narrator", "aside"), ANSWER, AGAIN], [{turn_repairs.unknown_roles_as_user}]),
]
_CALLS: list[_Probe] = [
    (
        _CALLED,
        [
            {call_repairs.arguments_as_text},
            {call_repairs.null_beside_calls},
            {call_repairs.arguments_as_text, call_repairs.null_beside_calls},
            {call_repairs.results_as_user},
            {call_repairs.spell_out_calls},
            AS_TEXT,
        ],
    ),
    (_round(_FIRST | {"id": "call_1"}, tool_call_id="call_1"), [{call_repairs.shorten_ids}]),
    (_round(_FIRST | {"id": None}, tool_call_id=None), [{call_repairs.give_ids}]),
    (_round(_FIRST, name=None), [{call_repairs.name_results}]),
    (_round(call("first", '{"zqbroken', IDS[0])), [{call_repairs.wrap_odd_arguments}]),
    (_round(call("first", ["zqlisted"], IDS[0])), [{call_repairs.wrap_odd_arguments}]),
    ([*_CALLED, AGAIN], [{turn_repairs.take_turns}]),
    ([ASK, calling(_FIRST), AGAIN], [{turn_repairs.take_turns}]),
    ([*_CALLED[1:], AGAIN], [{turn_repairs.start_with_user}]),
    ([ASK, ANSWER, _RESULT], [{call_repairs.stray_results_as_user}]),
    ([*_CALLED, _OTHER_RESULT | {"name": None}], [{call_repairs.unmatched_results_as_user}]),
    ([*_CALLED, _RESULT | {"content": "zqlater"}], [{call_repairs.unmatched_results_as_user}]),
    ([ASK, ANSWER, *_CALLED[1:]], [{turn_repairs.merge_assistant_turns}]),
    ([ASK, calling(_FIRST), ANSWER, AGAIN], [{turn_repairs.merge_assistant_turns}]),
    ([_SYSTEM, *_CALLED], [{turn_repairs.instructions_as_user_unless_asked}]),
    (_TALKED, [{call_repairs.text_before_calls}, AS_TEXT]),
    (
        [*_TALKED, ANSWER, AGAIN],
        [{call_repairs.text_before_finished_calls}, {turn_repairs.take_turns}, AS_TEXT],
    ),
    (_CALLED_BOTH, [{call_repairs.one_call_a_turn}, AS_TEXT]),
    (
        [*_CALLED_BOTH, calling(_SECOND), _OTHER_RESULT | {"content": "zqlater"}],
        [{call_repairs.make_ids_distinct}],
    ),
    ([*_CALLED, calling(_SECOND), _OTHER_RESULT, ANSWER, AGAIN], [AS_TEXT]),
]


def needed_repairs(render: Trial, *, has_tools: bool) -> set[Repair] | None:
    """The repairs that a template needs, or None if it cannot show even one question."""
    basics: list[set[Repair]] = [
        set(),
        {call_repairs.give_variables},
        {turn_repairs.content_as_parts},
        {turn_repairs.variables_in_parts},
    ]
    needed = next((each for each in basics if _shows(render, [ASK], each)), None)
    if needed is None:
        return None

    def mend(probes: list[_Probe]) -> None:
        for messages, remedies in probes:
            tried = (each for each in [set(), *remedies] if _shows(render, messages, needed | each))
            needed.update(next(tried, ()))

    mend(_TURNS)
    if not _knows_role(render, [say("developer", "system"), ASK], 0, needed):
        needed.add(turn_repairs.developer_as_system)
    if has_tools and "zqsecond" not in render([ASK], needed):
        needed.add(call_repairs.describe_tools)
    if has_tools and "zqsecond" not in render([_SYSTEM], needed):
        needed.add(turn_repairs.give_question)
    mend(_CALLS[:1])
    if call_repairs.spell_out_calls in needed and not _knows_role(render, _CALLED, 2, needed):
        needed.add(call_repairs.results_as_user)
    mend(_CALLS[1:])
    # A template that prints a name which is not there leaves a hole, and does not fail.
    named, unnamed = (render(_round(_FIRST, name=name), needed) for name in ("zqname", None))
    if named != unnamed and named.replace("zqname", "") == unnamed:
        needed.add(call_repairs.name_results)
    return needed


def _shows(render: Trial, messages: Sequence[Turn], repairs: Set[Repair]) -> bool:
    text = render(messages, repairs)
    wanted = json.dumps([[each["content"], each.get("tool_calls")] for each in messages])
    # Python's spelling of a mapping shows that the template took it for text.
    is_garbled = any(each in text for each in ("{'zqkey': 'zq", "{'type': 'text'"))
    return all(word in text for word in _SENTINEL.findall(wanted)) and not is_garbled


def _knows_role(render: Trial, messages: list[Turn], place: int, repairs: Set[Repair]) -> bool:
    """Whether the template treats this role specially, and does not just print any role."""
    repairs = repairs - {turn_repairs.unknown_roles_as_user, turn_repairs.instructions_as_user}
    role, renamed = messages[place]["role"], messages.copy()
    renamed[place] = messages[place] | {"role": "narrator"}
    generic = render(renamed, repairs).replace("narrator", role)
    return _shows(render, messages, repairs) and render(messages, repairs) != generic
