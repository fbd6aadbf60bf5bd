"""`context_management`: clearing old reasoning and results before the model sees them."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from plancha.errors import RequestError
from plancha.server.errors import Json

# The tokens of the prompt that some messages would make.
Measure = Callable[[list[Json]], int]
Edited = tuple[list[Json], Json] | None  # the messages, and a count for the reply

_CLEARED = "[This result was cleared to save room.]"


class Amount(BaseModel):
    type: str
    value: int = Field(0, ge=0)


class ClearThinking(BaseModel):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | Amount = Amount(type="thinking_turns", value=1)

    def apply(self, messages: list[Json], measure: Measure) -> Edited:
        if self.keep == "all" or self.keep.type == "all":
            return None
        # A turn lasts until the user speaks again, however many tools it calls.
        turns: list[list[int]] = [[]]
        for at, message in enumerate(messages):
            if message["role"] == "user":
                turns.append([])
            elif message.get("reasoning"):
                turns[-1].append(at)
        old = list(filter(None, turns))[::-1][self.keep.value :]
        edited = messages.copy()
        for at in (at for turn in old for at in turn):
            edited[at] = edited[at] | {"reasoning": None}
        return (edited, {"cleared_thinking_turns": len(old)}) if old else None


class ClearToolUses(BaseModel):
    type: Literal["clear_tool_uses_20250919"]
    trigger: Amount = Amount(type="input_tokens", value=100_000)
    keep: Amount = Amount(type="tool_uses", value=3)
    clear_at_least: Amount | None = None
    exclude_tools: set[str] | None = None
    clear_tool_inputs: bool | set[str] | None = None

    def apply(self, messages: list[Json], measure: Measure) -> Edited:
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        spared = self.exclude_tools or ()
        older = calls[::-1][self.keep.value :]
        old = {call["id"] for call in older if call["function"]["name"] not in spared}
        if not old:
            return None
        tokens = measure(messages)
        if (len(calls) if self.trigger.type == "tool_uses" else tokens) <= self.trigger.value:
            return None
        edited = [self._cleared(message, old) for message in messages]
        if self.clear_at_least and tokens - measure(edited) < self.clear_at_least.value:
            return None
        return edited, {"cleared_tool_uses": len(old)}

    def _cleared(self, message: Json, old: set[str]) -> Json:
        if message["role"] == "tool":
            return message | {"content": _CLEARED} if message["tool_call_id"] in old else message
        inputs, calls = self.clear_tool_inputs, []
        for call in message.get("tool_calls", ()):
            name = call["function"]["name"]
            is_cleared = call["id"] in old and (inputs is True or name in (inputs or ()))
            calls.append(call | {"function": {"name": name}} if is_cleared else call)
        return message | {"tool_calls": calls}


class Compact(BaseModel):
    type: Literal["compact_20260112"]
    trigger: Amount | None = None

    def apply(self, messages: list[Json], measure: Measure) -> Edited:
        if measure(messages) > (self.trigger.value if self.trigger else 150_000):
            raise RequestError(
                f"the prompt is over the trigger of {self.type}, "
                "and compaction by the server is not supported",
                "context_management",
            )
        return None


class ContextManagement(BaseModel):
    # Each edit may have to measure the whole prompt.
    edits: list[Annotated[ClearThinking | ClearToolUses | Compact, Field(discriminator="type")]] = (
        Field([], max_length=3)
    )

    def apply(self, messages: list[Json], measure: Measure) -> tuple[list[Json], list[Json]]:
        """The messages to show, and a report of each edit that changed them."""
        reports = []
        for edit in self.edits:
            if result := edit.apply(messages, measure):
                edited, count = result
                saved = measure(messages) - measure(edited)
                reports.append({"type": edit.type, "cleared_input_tokens": saved} | count)
                messages = edited
        return messages, reports
