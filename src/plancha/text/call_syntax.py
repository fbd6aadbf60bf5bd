"""Finding tool calls in text, in the model's own notation and in those that models slip into."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from plancha.text import loose_json
from plancha.text.call_patterns import SPACE, CallPatterns, any_of, call_patterns, some_of
from plancha.text.dialects import COMMON_CLOSINGS, COMMON_STYLES, MARKER
from plancha.text.loose_json import Cursor, Malformed
from plancha.text.tagged_arguments import read_tagged
from plancha.text.tool_schemas import SchemaTypes
from plancha.text.tools import Function, ReplyForm

_NAME_KEYS = ("name", "tool_name", "function")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = (*_NAME_KEYS, *_ARGUMENT_KEYS, "type", "id", "tool_call_id", "index")

_FENCE = re.compile(rf"{SPACE}```[a-z_]*+")
_JSON_START = re.compile(rf"""{SPACE}\{{{SPACE}["']?(?:{"|".join(_CALL_KEYS)})["']?{SPACE}:""")
_UNMARKED_START = rf"(?:\[{SPACE})?{_JSON_START.pattern}|\[{SPACE}[\w.:/-]++(?:\(|\Z)"
_AFTER_JSON = re.compile(rf"{SPACE}(?:[}}<`]|\Z)")
_END = re.compile(rf"{SPACE}\Z")


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class _Written(NamedTuple):
    name: str
    arguments: dict[str, Any] | None  # None if the model gave only a name
    is_plain: bool = False  # ordinary JSON or Python, which an answer may also hold


class CallReader:
    """Parses calls. In its methods, `before` is the end of the answer's earlier text, if any."""

    def __init__(self, form: ReplyForm, *, expects_json: bool) -> None:
        self._functions = form.functions
        self._expects_json = expects_json
        self._style = style = form.dialect.calls
        self._patterns = [call_patterns(each, style) for each in (style, *COMMON_STYLES)]
        triggers = [style.trigger, *style.other_triggers]
        # A model may leave out the trigger, and begin with the call's own tag.
        tags = (re.match(r"\s*(<[^\s>=]+[>=]?)", each.style.head) for each in self._patterns)
        marked = [*filter(None, triggers), *(tag[1] for tag in tags if tag)]
        self.starts = (*marked, "```", "{", "[") if form.functions else ()
        self._start = re.compile("|".join(map(re.escape, self.starts)))
        self._likely_start = re.compile(
            f"(?:{_FENCE.pattern}{SPACE})?(?:{'|'.join(map(re.escape, marked))}|{_UNMARKED_START})"
        )
        self._trigger = re.compile(f"{SPACE}(?:{any_of(triggers)})")
        self._opening = some_of(style.opening)
        self._tail = some_of("}", style.tail)
        self._separator = some_of(",;", style.separator or "")
        self._closing = some_of(";]", style.closing, *COMMON_CLOSINGS)

    def may_start(self, text: str, before: str) -> bool:
        """Whether a call may start here, judged by a few dozen characters."""
        return bool(self._likely_start.match(text)) and not (self._expects_json and before)

    def may_name_a_tool(self, text: str) -> bool:
        """Whether the text has a tool's name or an arguments key, as a call's first lines do."""
        return any(word in text for word in (*self._functions, *_ARGUMENT_KEYS))

    def read(self, text: str, before: str, *, is_cut: bool) -> Iterator[Call | str]:
        """The calls and the text around them. `is_cut` says that the model had not finished."""
        cursor, done = Cursor(text, self._style.quote), 0
        while found := self._start.search(text, cursor.at):
            cursor.at = start = found.start()
            earlier = (before + text[:start] if start < 32 else text[start - 32 : start]).rstrip()
            if self.may_start(text[start : start + 64], earlier):
                for begin, end, call in self._run(cursor, earlier, is_cut):
                    yield from (text[done:begin], call)
                    done = end
            cursor.at = max(cursor.at, start + 1)
        yield text[done:]

    def call(self, name: str, arguments: str, *, is_cut: bool) -> Call | None:
        """The call, for a notation that has already split the name from the arguments."""
        try:
            value = loose_json.parse(arguments) if arguments.strip() or is_cut else None
            return _typed(self._functions[name], _object(value))
        except Malformed:
            return None

    def _run(self, cursor: Cursor, before: str, is_cut: bool) -> list[tuple[int, int, Call]]:
        """Calls that follow one another, each with the span that it takes, markup included."""
        start, style = cursor.at, self._style
        fences = 1 if cursor.match(_FENCE) else 0
        is_marked = bool(cursor.match(self._trigger))
        cursor.match(self._opening)
        fences += bool(cursor.match(_FENCE))
        cursor.take("[")
        found: list[tuple[int, int, _Written]] = []
        end = start
        while written := self._written(cursor, cursor.at > end, is_cut):
            if fences and cursor.take("```"):
                fences -= 1
            cursor.match(self._tail)
            found.append((end, cursor.at, written))
            end = cursor.at
            cursor.match(self._separator)
            fences += bool(cursor.at > end and cursor.match(_FENCE))
        if not found:
            return []
        reached, cursor.at = cursor.at, end
        cursor.match(self._closing)
        if fences and cursor.take("```"):
            cursor.match(self._closing)
        found[-1] = (found[-1][0], cursor.at, found[-1][2])
        is_held = cursor.text.startswith(style.trigger, start) if style.trigger else not before
        is_meant = is_marked or self._is_meant(found[0][2], cursor, before)
        cursor.at = max(cursor.at, reached)
        if not is_meant or (self._expects_json and not is_held):
            return []
        # The grammar holds only calls that begin as it would have them.
        named = ((span, self._functions.get(each.name), each) for *span, each in found)
        return [
            (span[0], span[1], _typed(function, each.arguments or {}))
            for span, function, each in named
            if function and (is_held or not function.strict)
        ]

    def _is_meant(self, first: _Written, cursor: Cursor, before: str) -> bool:
        """Whether a run with no trigger is more than an example, or a part of some JSON."""
        if not first.is_plain or cursor.text[cursor.at - 1] == ">":
            return True
        if not self._style.trigger and not (before or self._expects_json):
            return True
        if first.arguments is None or before.endswith('":'):
            return False
        return not self._style.trigger or bool(not before and _END.match(cursor.text, cursor.at))

    def _written(self, cursor: Cursor, is_led: bool, is_cut: bool) -> _Written | None:
        """Parse a call in any notation. On failure the cursor is as far on as any of them got."""
        start = reached = cursor.at
        for patterns in (None, *self._patterns):
            cursor.at = start
            try:
                if patterns is None:
                    return _json_call(cursor)
                if is_led or not patterns.starts_with_name:
                    return self._named_call(cursor, patterns, is_cut)
            except Malformed:
                reached = max(reached, cursor.at)
        cursor.at = reached
        return None

    def _named_call(self, cursor: Cursor, patterns: CallPatterns, is_cut: bool) -> _Written:
        style, head = patterns.style, patterns.head.match(cursor.text, cursor.at)
        if not head or (patterns.starts_with_name and head[1] not in self._functions):
            raise Malformed
        cursor.at = head.end()
        has_ended = not is_cut and _END.match(cursor.text, cursor.at)
        if style.tags and (
            patterns.key.match(cursor.text, cursor.at)
            or patterns.call_end.match(cursor.text, cursor.at)
        ):
            function = self._functions.get(head[1])
            declared = function.parameters.get("properties") if function else None
            arguments: Any = read_tagged(
                cursor, patterns, declared if isinstance(declared, dict) else (), is_cut=is_cut
            )
        elif has_ended and not style.head.endswith("NAME"):
            arguments = {}
        elif cursor.take("{"):
            arguments = cursor.members("}", ":")
            if style.tail.startswith("}") and not _AFTER_JSON.match(cursor.text, cursor.at):
                raise Malformed  # what follows may be more of the arguments
        elif style.is_python:
            return _Written(head[1], cursor.members(")", "="), is_plain=True)
        else:
            raise Malformed
        if patterns is not self._patterns[0]:  # the model's own tail is read after every call
            cursor.match(patterns.tail)
        return _Written(head[1], arguments, is_plain=not MARKER.search(style.head))


def _json_call(cursor: Cursor) -> _Written:
    if not _JSON_START.match(cursor.text, cursor.at):
        raise Malformed
    fields = cursor.value()
    if isinstance(fields.get("function"), dict):  # as in OpenAI's replies
        fields |= fields.pop("function")
    name = next((fields[key] for key in _NAME_KEYS if key in fields), None)
    if not isinstance(name, str) or fields.keys() - _CALL_KEYS:
        raise Malformed
    given = [_object(fields[key]) for key in _ARGUMENT_KEYS if key in fields]
    return _Written(name, max(given, key=len, default=None), is_plain=True)


def _object(arguments: object) -> dict[str, Any]:
    if isinstance(arguments, str) and arguments:
        arguments = loose_json.parse(arguments)
    if isinstance(arguments, dict):
        return arguments
    if arguments:
        raise Malformed
    return {}


def _typed(function: Function, arguments: dict[str, Any]) -> Call:
    typed = SchemaTypes(function.parameters).conform_members(arguments, [function.parameters])
    return Call(function.name, loose_json.write(typed))
