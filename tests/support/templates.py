"""Chat templates with the habits of real ones."""

_PLAIN = "<{{ m.role }}>{{ m.content }}</turn>"
_JSON_CALLS = (
    "{% for c in m.tool_calls %}<tool_call>\n"
    "{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}\n"
    "</tool_call>{% endfor %}"
)


def template(
    *,
    tools="{{ tools | tojson }}",
    before="",
    check="",
    turn=_PLAIN,
    text="{{ m.content }}",
    calls=_JSON_CALLS,
    result="<result>{{ m.content }}</turn>",
):
    """With no changes, it shows everything. `check` runs before each message."""
    return (
        f"{before}{{% if tools %}}{tools}{{% endif %}}{{% for m in messages %}}{check}"
        f"{{% if m.tool_calls %}}<assistant>{text}{calls}</turn>"
        f"{{% elif m.role == 'tool' %}}{result}{{% else %}}{turn}{{% endif %}}{{% endfor %}}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


def _each_call(call, opening="", separator="", closing=""):
    return template(
        calls=f"{opening}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{{{ '' if loop.last else '{separator}' }}}}{{% endfor %}}{closing}"
    )


def _each_argument(argument):
    return f"{{% for k, v in f.arguments.items() %}}{argument}{{% endfor %}}"


_VALUE = "{{ v if v is string else v | tojson }}"
NOTATIONS = {
    "sections": _each_call(
        "<|call|>fn.{{ f.name }}:{{ loop.index0 }}<|with|>{{ f.arguments | tojson }}<|/call|>",
        "<|calls|>",
        "",
        "<|/calls|>",
    ),
    "fenced": _each_call("<run>{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```</run>"),
    "list": _each_call(
        "{{ {'id': c.id, 'tool': f.name, 'with': f.arguments} | tojson }}",
        "<act>[",
        ", ",
        "]</act>",
    ),
    "names as keys": _each_call("{{ {f.name: f.arguments} | tojson }}", "<act>[", ", ", "]</act>"),
    "keys and values": _each_call(
        "<tool_call>{{ f.name }}"
        + _each_argument(f"<key>{{{{ k }}}}</key><value>{_VALUE}</value>")
        + "</tool_call>"
    ),
    "attributes": _each_call(
        '\n<use name="{{ f.name }}">'
        + _each_argument(f'<arg name="{{{{ k }}}}" text="{{{{ v is string }}}}">{_VALUE}</arg>\n')
        + "</use>",
        "<uses>",
        "",
        "\n</uses>",
    ),
    "python": _each_call(
        "{{ f.name }}(" + _each_argument("{{ k }}={{ v | tojson }}, ") + ")",
        "<py>[",
        ", ",
        "]</py>",
    ),
    "own quotes": _each_call(
        "<go>{{ f.name }}{ "
        + _each_argument("{{ k }}:{{ '<q>' + v + '<q>' if v is string else v | tojson }},")
        + "}</go>"
    ),
}
