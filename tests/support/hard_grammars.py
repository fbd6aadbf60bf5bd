"""Grammars within the limit of size that overflow a stack, or take minutes or gigabytes."""


def _schema_chain(length, link):
    links = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(length)}
    return {"json": {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}}


def _rule_chain(length, name, link='"a" {0}'):
    rules = (f"{name}{at}: {link.format(f'{name}{at + 1}')}" for at in range(length))
    return {"grammar": "\n".join([f"start: {name}0", *rules, f'{name}{length}: "a"'])}


DEEP = {
    "$defs": _schema_chain(1000, lambda rest: {"type": "object", "properties": {"a": rest}}),
    "items": _schema_chain(1500, lambda rest: {"type": "array", "items": rest}),
    "rules": _rule_chain(12_000, "r"),
    "terminals": _rule_chain(12_000, "R"),
}
COSTLY = {
    "optional properties": {
        "json": {"properties": {f"p{at}": {"type": "null"} for at in range(8000)}}
    },
    "optional letters": {"regex": "a?b?" * 30_000},
    "doubling terminals": _rule_chain(40, "R", "{0} {0}"),
    "GBNF rules": {
        "grammar": "\n".join(["root ::= r0", *(f"r{at} ::= r{at + 1}" for at in range(12_000))])
        + '\nr12000 ::= "a"'
    },
}
AMBIGUOUS = {"grammar": "start: s\ns: s s | /[a-z ]/"}
