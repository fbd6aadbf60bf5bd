"""A custom tool's grammar as a regular expression, the only way to constrain a JSON string."""

import json
import re

MAX_PATTERN_CHARACTERS = 16 << 10

# An unclosed string or regex is one token too, or each quote in it would start another scan.
_TOKEN = re.compile(
    r"""[ \t\r]+ | (?://|\#).* | ->[ \t]*\w+
    | (?P<token>
        "(?:[^"\\\n]|\\.)*"?(?:\.\."[^"\\]"|i\b)? | /(?:[^/\\\n]|\\.)+/?[is]*
        | \w+ | \{\d+(?:,\d*)?\} | \n(?:[ \t]*\|)? | .
    )""",
    re.VERBOSE,
)
_SIGNS = {"(": "(?:", "[": "(?:", "]": ")?", ")": ")", "|": "|", "?": "?", "*": "*", "+": "+"}
# The most used terminals of Lark's `common`.
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "INT": "[0-9]+",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
}


def as_pattern(syntax: str, definition: str) -> str | None:
    """The pattern, or None if it is too large, or the Lark recurses or has `%ignore`."""
    if len(definition) > MAX_PATTERN_CHARACTERS:
        return None
    try:
        body = definition if syntax == "regex" else _expand("start", _rules(definition), {})
    except (ValueError, LookupError, RecursionError):
        return None
    return f"^(?:{body})$"


def _rules(grammar: str) -> dict[str, list[str]]:
    lines: list[list[str]] = [[]]
    for token in filter(None, (each["token"] for each in _TOKEN.finditer(grammar))):
        if token == "\n":
            lines.append([])
        else:
            lines[-1].append(token.strip())
    rules = {}
    for line in filter(None, lines):
        match line:
            case [name, ":", *body] | ["?" | "!", name, ":", *body]:
                rules[name] = body
            case ["%", "import", "common", ".", name]:
                rules[name] = [f"/{_COMMON[name]}/"]
            case _:
                raise ValueError("neither a rule nor an import")
    return rules


def _expand(name: str, rules: dict[str, list[str]], done: dict[str, str]) -> str:
    if name not in done:
        pattern = ""
        # Taking the rule out makes a LookupError of any that refers to itself.
        for token in rules.pop(name):
            pattern += _SIGNS.get(token) or _atom(token, rules, done)
            if len(pattern) > MAX_PATTERN_CHARACTERS:
                raise ValueError("too large")
        done[name] = pattern
    return done[name]


def _atom(token: str, rules: dict[str, list[str]], done: dict[str, str]) -> str:
    if token.startswith("{"):
        return token
    if regex := re.fullmatch("/(.+)/([is]*)", token):
        return f"(?{regex[2]}:{regex[1]})"
    if ends := re.fullmatch(r'"(.)"\.\."(.)"', token):
        return f"[{_escape(ends[1])}-{_escape(ends[2])}]"
    if token.startswith('"'):
        return f"(?{'i' * token.endswith('i')}:{_escape(json.loads(token.removesuffix('i')))})"
    return f"(?:{_expand(token, rules, done)})"


def _escape(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$-]", r"\\\g<0>", text)
