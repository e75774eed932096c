"""The board's chat templates beside Jinja, under ASan and UBSan."""

import json
import random

import pytest

from skdeploy.deploy.text.prompt import Prompter
from skdeploy.deploy.text.tables.template import compile_template
from skdeploy.deploy.text.tables.template_samples import sample_conversations
from skdeploy.export.errors import SkdeployError
from tests.boards.runtime.library import DAMAGED, EFFORT, INVALID, NO_MEMORY, TOO_LONG, UNSUPPORTED
from tests.boards.runtime.templates import on_host, running_board
from tests.support import text_cases

STATUSES = (0, INVALID, NO_MEMORY, DAMAGED, UNSUPPORTED, TOO_LONG)
HELLO = {"messages": [{"role": "user", "content": "{{ 7 * 7 }}"}], "tools": [], "arguments": {}}
VALUES = {
    "word": " Straße ǅ ω ",
    "numbers": [3, 1.5, -2, 10**15, 1e-7],
    "people": [{"name": "b", "age": 2}, {"name": "A", "age": None}, {"name": "c", "age": 2}],
    "table": {"z": [True, None], "A": {"é": "<'\">"}, "items": 0},
}
SNIPPETS = [
    "{{ word | trim | upper }}|{{ word | lower }}|{{ word.split() }}|{{ word[::-2] }}",
    "{{ numbers }} {{ [1, 2] | sum }} {{ numbers | sort(reverse=true) }}",
    "{{ 7 // -2 }} {{ -7 % 3 }} {{ word[-3] }} {{ missing | default(2) }}",
    "{{ table }} {{ table | tojson }} {{ table | tojson(indent=2, sort_keys=true) }}",
    "{% for k, v in table | dictsort %}{{ loop.revindex }}{{ k }}={{ v }}{% endfor %}",
    "{{ table['items'] }} {{ table.get('q', 1 / 3) }} {{ table.missing is defined }}",
    "{{ people | selectattr('age') | map(attribute='name') | join(', ') }}",
    "{{ people | rejectattr('age', 'eq', 2) | list | length }} {{ people | first }}",
    "{% set n = namespace(x=0) %}{% for i in range(9) if i is odd %}{% if i > 5 %}{% break %}"
    "{% endif %}{% set n.x = n.x + i %}{{ loop.previtem }}{% else %}no{% endfor %}{{ n.x }}",
    "{% macro f(n, by=1) %}{{ n }}{% if n %}{{ f(n - by) }}{% endif %}{% endmacro %}"
    "{{ f(4, by=2) }}",
    "{% set x = 1 %}{% for i in [1, 2] %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}",
    "{% set x %}a\n b{% endset %}{{ x | indent(2) }}{{ x.replace('a', 'b') ~ 1 ~ none }}",
    "  {%- if 1 < 2 <= 2 and 'a' in 'abc' -%} \n yes {% endif %}\n {{ '' or [] or 0.0 }}",
    "{{ strftime_now('%d %b %Y, %H:%M') }} {{ '12' | int + 'x' | int(4) }}",
    "{{ (table | items).type is defined }}",
    "{{ missing.deeper }}",
    "{{ 1 + 'a' }}",
    "{{ raise_exception('no ' ~ word) }}",
]


@pytest.fixture(scope="module")
def board():
    with running_board() as running:
        yield running


def prompter_with(source, tmp_path):
    folder = tmp_path / "llama3"
    if not folder.exists():
        text_cases.write("llama3", tmp_path)
    (folder / "chat_template.jinja").write_text(source)
    return Prompter(folder)


def assert_same(board, prompter, request):
    expected = on_host(prompter, request)
    status, text = board.ask("R", request)
    assert (None if status == INVALID else text) == expected, request
    return expected is not None


@pytest.mark.parametrize(
    "name", ["smollm2", "function_gemma", "qwen2", "llama3", "named_templates"]
)
def test_a_family_s_template_equals_jinja(board, name, tmp_path):
    prompter = Prompter(text_cases.write(name, tmp_path))
    board.open(compile_template(prompter))
    requests = sample_conversations(1000 * EFFORT, seed=1)
    assert sum(assert_same(board, prompter, request) for request in requests) > len(requests) / 2


@pytest.mark.parametrize(
    ("sign", "name", "written"),
    [
        (
            "List of tools: ",
            "LFM2",
            '<|tool_call_start|>[set_light(room="K\\"ü", on=True), get_time()]<|tool_call_end|>',
        ),
        (
            "Answer with <|tool_call|>: ",
            "Granite",
            '<|tool_call|>[{"name": "set_light", "arguments": {"room": "K\\"ü", "on": true}}, '
            '{"name": "get_time", "arguments": {}}]',
        ),
        (
            "Answer within <tool_call> tags: ",
            "Hermes, Qwen",
            '<tool_call>\n{"name": "set_light", "arguments": {"room": "K\\"ü", "on": true}}\n'
            '</tool_call>\n<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>',
        ),
    ],
    ids=["lfm2", "granite", "smollm3"],
)
def test_a_template_that_reads_no_calls_gets_them_as_text(board, sign, name, written, tmp_path):
    source = f"  {{% if tools %}}{sign}{{{{ tools | length }}}}{{% endif %}}"
    source += "{% for x in messages %}|{{ x.content }}{% endfor %}"
    prompter = prompter_with(source, tmp_path)
    board.open(compile_template(prompter))
    assert prompter.call_format(text_cases.TOOLS).name == name
    calls = [{"name": "set_light", "arguments": {"room": 'K"ü', "on": True}}, {"name": "get_time"}]
    user, result = ({"role": role, "content": role} for role in ("user", "tool"))
    for content, expected in [("", written), ("Yes.", f"Yes.\n{written}"), (written, written)]:
        turn = {"role": "assistant", "content": content, "tool_calls": calls}
        request = HELLO | {"messages": [user, turn, result], "tools": text_cases.TOOLS}
        assert board.ask("R", request) == (0, f"{sign}2|user|{expected}|tool")
        assert assert_same(board, prompter, request)
    for request in sample_conversations(100 * EFFORT, seed=2):
        assert_same(board, prompter, request)


def test_expressions_and_statements_equal_jinja_s(board, tmp_path):
    rendered = 0
    for source in SNIPPETS:
        prompter = prompter_with(source, tmp_path)
        board.open(compile_template(prompter))
        rendered += assert_same(board, prompter, HELLO | {"arguments": VALUES})
    assert rendered == len(SNIPPETS) - 3


def test_a_message_is_never_run_as_a_template(board, tmp_path):
    board.open(compile_template(prompter_with("{{ messages[0].content }}", tmp_path)))
    assert board.ask("R", HELLO) == (0, "{{ 7 * 7 }}")


def test_what_the_board_lacks_is_named_at_build_time(tmp_path):
    with pytest.raises(SkdeployError, match="wordwrap"):
        compile_template(prompter_with("{{ messages[0].content | wordwrap }}", tmp_path))


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% set n = namespace(x='ab') %}{% for a in range(99) %}{% set n.x = n.x + n.x %}"
        "{% endfor %}",
        "{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}",
    ],
    ids=["steps", "depth", "memory", "size"],
)
def test_a_template_past_a_limit_is_stopped(board, source, tmp_path):
    board.open(compile_template(prompter_with(source, tmp_path)))
    status, message = board.ask("R", HELLO)
    assert status in (INVALID, TOO_LONG) and "template" in message


def mutated(data, seeded, alphabet):
    changed = bytearray(data)
    for _ in range(seeded.randint(1, 3)):
        at = seeded.randrange(len(changed))
        changed[at : at + seeded.choice((1, 1, 1, 0, 3))] = [seeded.choice(alphabet)]
    return bytes(changed)


def test_a_damaged_table_never_crashes_it(board, tmp_path):
    seeded, requests = random.Random(0), sample_conversations(20, seed=2)
    table = compile_template(Prompter(text_cases.write("function_gemma", tmp_path)))
    for _ in range(500 * EFFORT):
        changed = bytearray(table)
        for _ in range(seeded.randint(1, 8)):
            changed[seeded.randrange(len(table))] = seeded.choice((0, 1, 2, 7, 40, 255))
        status, _ = board.ask("T", bytes(changed))
        assert (status or board.ask("R", seeded.choice(requests))[0]) in STATUSES


def test_damaged_requests_are_read_as_the_host_reads_them(board, tmp_path):
    def refuse(constant):
        raise ValueError(constant)

    seeded, prompter = random.Random(0), Prompter(text_cases.write("qwen2", tmp_path))
    board.open(compile_template(prompter))
    for request in sample_conversations(1500 * EFFORT, seed=3):
        data = mutated(
            json.dumps(request, ensure_ascii=False).encode(), seeded, b'0e-,:[]{}"\\ \xff'
        )
        status, text = board.ask("J", data)
        try:
            written = json.dumps(
                json.loads(data.decode(), parse_constant=refuse), ensure_ascii=False
            )
        except ValueError:
            assert status == INVALID, data
            continue
        assert (status, text) == (0, written)
        assert board.ask("R", data)[0] in STATUSES
