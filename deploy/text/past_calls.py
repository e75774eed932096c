"""Keeps earlier tool calls in a conversation whose template never reads `tool_calls`.

The templates of LFM2, Granite 3 and SmolLM3 list the tools, but expect each call as the text that
the model wrote. Jinja that runs before them puts it there, so the board needs no code for this.
"""

import json

from .call_formats import GRANITE, HERMES, LFM2, CallFormat

_SIGNS = {"List of tools: ": LFM2, GRANITE.opener: GRANITE, HERMES.opener: HERMES}
"""Words that show which format such a template's model writes."""

_AS_JSON = "{{ (call.arguments or {}) | tojson }}"
_AS_KEYWORDS = """\
({% for key, value in (call.arguments or {}) | items %}
{{ key }}={{ value | tojson if value is string else value }}{{ ', ' if not loop.last }}
{% endfor %})"""

_REWRITE = """\
{% set rewritten = namespace(turns=messages) %}
{% for turn in messages %}
{% if turn.tool_calls and OPENER not in (turn.content or '') %}
{% set text %}{{ turn.content ~ '\\n' if turn.content }}{{ FIRST }}
{% for call in turn.tool_calls | map(attribute='function') %}
{{ BEFORE_NAME }}{{ call.name }}{{ AFTER_NAME }}ARGUMENTS{{ AFTER_ARGUMENTS }}
{{ BETWEEN if not loop.last }}
{% endfor %}{{ LAST }}{% endset %}
{% set rewritten.turns = rewritten.turns[:loop.index0] + [dict(turn, content=text)]
 + rewritten.turns[loop.index:] %}
{% endif %}
{% endfor %}
{% set messages = rewritten.turns %}"""


def keeping_calls(source: str) -> str:
    """Returns a template's source, with the rewriting before it if the template needs that."""
    row = next((row for sign, row in _SIGNS.items() if sign in source), None)
    if row is None or "tool_calls" in source:
        return source
    # Jinja drops this line break, and starts the template on a line of its own as before.
    return _rewrite(row).replace("\n", "") + "\n" + source


def _rewrite(row: CallFormat) -> str:
    if row.between_calls is None:  # One list holds them all.
        first, between, last = row.opener + "[", ", ", "]" + row.closer
    else:
        first, last = row.opener, row.closer
        between = last + row.between_calls + first
    texts = {
        "OPENER": row.opener,
        "FIRST": first,
        "BEFORE_NAME": row.before_name.removeprefix("["),
        "AFTER_NAME": row.after_name,
        "AFTER_ARGUMENTS": row.after_arguments.removesuffix("]"),
        "BETWEEN": between,
        "LAST": last,
    }
    source = _REWRITE
    for name, text in texts.items():
        source = source.replace(name, json.dumps(text))
    return source.replace("ARGUMENTS", _AS_KEYWORDS if row is LFM2 else _AS_JSON)
