"""Compiles a model's chat templates into template.table, which the board interprets.

boards/runtime/text/template/table.h describes the file.
"""

import json
import struct
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from functools import cache
from itertools import accumulate, groupby
from typing import Any

from jinja2 import TemplateError
from jinja2.sandbox import modifies_known_mutable
from markupsafe import Markup

from ....export.errors import SkdeployError
from ..call_formats import HERMES
from ..messages import TOOL_PROMPT, with_tool_prompt
from ..prompt import _QUESTION, Prompter
from ..template import _compile
from .template_nodes import Node, NodePacker, UnsupportedError
from .template_statements import compile_tree

VERSION = 1
MOST_SLOTS = 4096

_MARK = "\0"
_LAST_CASED = 0x1FFFF


def compile_template(prompter: Prompter) -> bytes:
    """A model without a template gets a table too, which says so."""
    return pack_templates(prompter.template._sources, prompter.tokenizer.special_tokens)


def fixed_clock(seconds: int) -> dict[str, Any]:
    """Returns template arguments that show the host the time that `fixed_time` shows a board."""
    return {"strftime_now": datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None).strftime}


def pack_templates(sources: Mapping[str, str], tokens: Mapping[str, str]) -> bytes:
    used = {name: _compiled(sources[name]) for name in ("default", "tool_use") if name in sources}
    packer = NodePacker()
    samples: list[object] = [0, 0.0, "", Markup(), [], (), {}, (name for name in used)]
    settings = {
        "templates": {name: packer.add(root) for name, (root, _) in used.items()},
        "slots": max((slots for _, slots in used.values()), default=0),
        "builtins": list(packer.builtins),
        "tokens": dict(tokens),
        "probe": [_QUESTION],
        "tool_prompt": _tool_prompt_words(),
        "attributes": {type(x).__name__: _attributes(x) for x in samples},
    }
    sections = [
        json.dumps(settings).encode(),
        b"".join(source.encode(errors="replace") + b"\xff" for source in sources.values()),
        _words(packer.words),
        bytes(packer.texts),
        *_unicode_sections(),
    ]
    offsets = accumulate(map(len, sections), initial=8 + 8 * len(sections))
    directory = (x for place in zip(offsets, map(len, sections), strict=False) for x in place)
    return b"".join([b"SKTP", _words([VERSION, *directory]), *sections])


def _compiled(source: str) -> tuple[Node, int]:
    try:
        root, slots = compile_tree(_compile(source).environment.parse(source))
        if slots > MOST_SLOTS:
            raise UnsupportedError(f"more than {MOST_SLOTS:,} variables")
    except UnsupportedError as error:
        where = f" on line {error.line}" if error.line else ""
        raise SkdeployError(f"The chat template uses {error}{where}, which skd lacks.") from error
    # Jinja asserts where a block's filter names an unknown variable.
    except (TemplateError, SyntaxError, AssertionError, RecursionError) as error:
        raise SkdeployError(f"The chat template cannot be compiled: {error}") from error
    return root, slots


def _words(numbers: Iterable[int]) -> bytes:
    listed = list(numbers)
    return struct.pack(f"<{len(listed)}I", *listed)


def _tool_prompt_words() -> dict[str, str]:
    result = with_tool_prompt([{"role": "tool", "content": _MARK}], [])[-1]["content"]
    around = {
        ("before_tools", "after_tools"): TOOL_PROMPT.format(tools=_MARK),
        ("before_result", "after_result"): result,
        ("before_name", "before_arguments"): HERMES.frame(_MARK),
    }
    words = {
        key: part
        for keys, text in around.items()
        for key, part in zip(keys, text.split(_MARK), strict=True)
    }
    return words | {"after_arguments": HERMES.after_arguments + HERMES.closer}


def _attributes(value: object) -> str:
    """Returns the names that a template finds on such a value where it has no such item."""
    public = (name for name in dir(value) if not name.startswith("_"))
    return " ".join(name for name in public if not modifies_known_mutable(value, name))


@cache
def _unicode_sections() -> list[bytes]:
    maps = _case_map(str.upper, str), _case_map(str.lower, str), _case_map(str.title, str.upper)
    runs = groupby(map(str.isprintable, map(chr, range(sys.maxunicode + 1))))
    return [*maps, _words(accumulate(len(list(run)) for _, run in runs))]


def _case_map(change: Callable[[str], str], usual: Callable[[str], str]) -> bytes:
    changed = (x for x in map(chr, range(_LAST_CASED + 1)) if change(x) != usual(x))
    return b"".join(struct.pack("<I8s", ord(x), change(x).encode()) for x in changed)
