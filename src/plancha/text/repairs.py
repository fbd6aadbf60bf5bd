"""Ways to reshape a conversation, each for one thing that a chat template may not be able to show.

A repair leaves alone a conversation that lacks that thing. It changes messages where they stand,
so that the prompt of a growing conversation keeps its prefix.
"""

from collections.abc import Set
from itertools import pairwise

from plancha.cooperation import checkpoint
from plancha.text import call_repairs, turn_repairs
from plancha.text.conversation import Conversation, Repair, has_calls

# Those that make a kind of message come before those that mend that kind.
_IN_ORDER: tuple[Repair, ...] = (
    turn_repairs.developer_as_system,
    turn_repairs.unknown_roles_as_user,
    call_repairs.plain_schemas,
    call_repairs.describe_tools,
    call_repairs.give_variables,
    call_repairs.give_ids,
    call_repairs.make_ids_distinct,
    call_repairs.shorten_ids,
    call_repairs.name_results,
    call_repairs.wrap_odd_arguments,
    call_repairs.spell_out_calls,
    call_repairs.results_as_user,
    turn_repairs.merge_opening_instructions,
    turn_repairs.later_instructions_as_user,
    turn_repairs.instructions_as_user,
    call_repairs.stray_results_as_user,
    call_repairs.unmatched_results_as_user,
    turn_repairs.instructions_as_user_unless_asked,
    turn_repairs.merge_answers,
    turn_repairs.merge_assistant_turns,
    call_repairs.text_before_calls,
    call_repairs.text_before_finished_calls,
    call_repairs.one_call_a_turn,
    turn_repairs.give_question,
    turn_repairs.start_with_user,
    turn_repairs.merge_user_turns,
    turn_repairs.take_turns,
    turn_repairs.fill_empty_turns,
    turn_repairs.give_reasoning,
    turn_repairs.break_markers,
    call_repairs.arguments_as_text,
    call_repairs.null_beside_calls,
    turn_repairs.content_as_parts,
    turn_repairs.variables_in_parts,
)


def apply(chat: Conversation, needed: Set[Repair]) -> None:
    for before, message in pairwise(chat.messages):
        if message["role"] == "function" and (has_calls(before) or before["role"] == "tool"):
            message["role"] = "tool"  # its name since OpenAI allowed several calls
    if chat.style.trigger == "[TOOL_CALLS]":  # the models know no other ids either
        needed = needed | {call_repairs.shorten_ids}
    for repair in _IN_ORDER:
        if repair in needed:
            checkpoint()
            repair(chat)
