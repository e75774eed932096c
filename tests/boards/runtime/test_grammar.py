"""The schema compiler and the matcher under ASan, against jsonschema and llguidance."""

import json
import os
import random
import subprocess
from dataclasses import asdict
from datetime import date
from pathlib import Path

import jsonschema
import llguidance
import numpy as np
import pytest

from skdeploy.boards.runtime.portable import C_FLAGS, SOURCE_FOLDER
from skdeploy.deploy.text.call_formats import FORMATS
from skdeploy.deploy.text.tokenizer import Tokenizer
from skdeploy.deploy.text.tool_calls import parse_reply
from skdeploy.deploy.text.vocabulary import pack_vocabulary, token_bytes
from skdeploy.export.checkpoint import Checkpoint
from tests.boards.runtime.library import EFFORT, FLAGS, SANITIZER_OPTIONS, installed
from tests.support import checkpoints, schemas
from tests.support.bundles import shared_file
from tests.support.needs import need
from tests.support.schemas import compact

SMOLLM2_TOKENS, SMOLLM2_STOP = 49_152, 2


def compile_checks(path):
    built = installed("address") / "build"
    objects = [*built.glob("text/*.o"), built / "base.o", built / "os/pages.o"]
    main = Path(__file__).with_name("grammar_checks.c")
    subprocess.run(
        ["cc", *C_FLAGS, *FLAGS["address"], "-I", SOURCE_FOLDER, main, *objects, "-o", path],
        check=True,
    )


class Checks:
    def __init__(self, trie, count):
        need("cc", "setarch")
        command = ["setarch", "-R", shared_file("grammar_checks", compile_checks), trie, str(count)]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self.process = subprocess.Popen(command, env=os.environ | SANITIZER_OPTIONS, **pipes)

    def __call__(self, letter, *texts):
        first, second = (x if isinstance(x, bytes) else str(x).encode() for x in (*texts, "")[:2])
        self.process.stdin.write(b"%s%s\0%s\0" % (letter.encode(), first, second))
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"it crashed on {texts}"
        return line.decode(errors="replace").strip()

    def replies(self, count):
        made = [self("R", seed) for seed in range(count)]
        assert "stuck" not in made
        return [bytes.fromhex(each).decode() for each in made if each != "long"]

    def close(self):
        self.process.stdin.close()
        assert self.process.wait() == 0


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint.open(checkpoints.SMOLLM2).folder)


@pytest.fixture(scope="module")
def texts(tokenizer):
    return token_bytes(tokenizer, SMOLLM2_TOKENS, [SMOLLM2_STOP])


@pytest.fixture(scope="module")
def checks(texts, tmp_path_factory):
    trie = tmp_path_factory.mktemp("grammar") / "vocabulary.trie"
    trie.write_bytes(pack_vocabulary(texts))
    running = Checks(trie, len(texts))
    yield running
    running.close()


def test_every_reply_is_valid_and_every_instance_is_accepted(checks):
    finished = 0
    for seed in range(200 * EFFORT):
        schema, make = schemas.document(random.Random(seed))
        validator = jsonschema.Draft202012Validator(schema)
        assert checks("g", json.dumps(schema)) == "", schema
        for instance in (make() for _ in range(5)):
            validator.validate(instance)
            assert checks("A", compact(instance)) == "1", (schema, instance)
        for reply in checks.replies(5):
            assert validator.is_valid(json.loads(reply)), (schema, reply)
            finished += 1
    assert finished > 600 * EFFORT


@pytest.mark.parametrize(
    ("schema", "refused"),
    [
        ({"type": "integer"}, ["01", "1.0", "-", "1e3", "1" * 19]),
        ({"exclusiveMinimum": 0, "maximum": 1e-3, "type": "number"}, ["0", "0.0011", "-0", "1e-4"]),
        (
            {"maxLength": 1, "type": "string"},
            ['"ab"', r'"\ud83d"', r'"\udc00"', '"\t"', b'"\xc0\x80"'],
        ),
        ({"properties": {"a": {"type": "null"}}, "additionalProperties": True}, [r'{"\u0061":1}']),
        (
            {"properties": {"a": False, "b": {"$ref": "#/properties/a"}}},
            ['{"a":1}', '{"b":1}', '{"c":1}'],
        ),
        ({"type": "string", "format": "date"}, ['"2023-02-29"', '"2024-04-31"', '"2100-02-29"']),
    ],
)
def test_what_is_not_allowed_is_refused(checks, schema, refused):
    assert checks("g", json.dumps(schema)) == ""
    assert [checks("A", text) for text in refused] == ["0"] * len(refused)
    assert checks.replies(10)


def test_a_date_exists(checks):
    checks("g", '{"type": "string", "format": "date"}')
    assert len({date.fromisoformat(json.loads(reply)) for reply in checks.replies(200)}) > 100
    assert checks("A", '"2024-02-29"') == "1"


def test_masks_are_those_of_llguidance(checks, tokenizer, texts):
    """Ours allow a space after a comma or a colon, and more spellings of a character."""
    schema = {
        "type": "object",
        "properties": {
            "room": {"enum": ["hall", "living room", "kitchen"]},
            "level": {"type": "integer", "minimum": 5, "maximum": 120},
            "name": {"type": "string", "maxLength": 6},
            "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        },
        "required": ["room", "name"],
        "additionalProperties": False,
    }
    source = (Checkpoint.open(checkpoints.SMOLLM2).folder / "tokenizer.json").read_text()
    spacing = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    grammar = {"grammars": [{"json_schema": schema | {"x-guidance": spacing}}]}
    theirs = llguidance.LLMatcher(
        llguidance.LLTokenizer(source, eos_token=SMOLLM2_STOP), json.dumps(grammar)
    )
    checks("g", json.dumps(schema))
    ids = tokenizer.encode(
        '{"room": "living room","level":117,"name":"né ho","tags":[true, false]}'
    )
    plain = {n for n, text in enumerate(texts) if text and not set(text) & set(b"\\\x7f")}
    compared = 0
    for count, token in enumerate(ids):
        ours = set(map(int, checks("M", b"".join(texts[x] for x in ids[:count])).split())) & plain
        mask = (
            set(np.flatnonzero(np.frombuffer(theirs.compute_logit_bias(), np.uint8)).tolist())
            & plain
        )
        # Where text is forced, llguidance allows only the tokenizer's own first token of it.
        assert mask <= ours if theirs.compute_ff_bytes() else mask == ours, ids[:count]
        compared += mask == ours
        assert theirs.consume_token(token)
    assert compared > len(ids) // 2
    assert checks("M", b"".join(texts[x] for x in ids)) == "-1"


@pytest.mark.parametrize("format", FORMATS, ids=lambda row: row.name)
def test_a_call_that_is_held_to_a_format_is_parsed_back(checks, format):
    parameters = {
        "properties": {
            "room": {"enum": ["hall", "12"]},
            "Level": {"type": "integer", "minimum": 0, "maximum": 9},
            "on": {"type": "boolean"},
            "note": {"type": "string", "pattern": "^[a-z]{1,3}$"},
            "at": {
                "type": "array",
                "maxItems": 2,
                "items": {"type": "object", "properties": {"x": {"type": ["null", "boolean"]}}},
            },
        },
        "required": ["room"],
    }
    offered = {"set_light": parameters, "set": {"properties": {}}}
    tools = [{"function": {"name": name, "parameters": x}} for name, x in offered.items()]
    row = {key: value for key, value in asdict(format).items() if value is not None}
    form = {"format": row, "tools": offered, "required": True, "parallel": "between_calls" in row}
    assert checks("g", "", json.dumps(form)) == ""
    replies = checks.replies(40)
    assert len(replies) > 10
    for reply in replies:
        parsed = parse_reply(reply, tools)
        assert parsed.calls and (parsed.text, parsed.malformed) == ("", ()), reply


def test_with_auto_only_a_call_outside_reasoning_is_held(checks):
    form = {"format": {"opener": "<c>", "closer": "</c>"}, "tools": {"f": {"properties": {}}}}
    form |= {"reasoning_opener": "<think>", "reasoning_closer": "</think>"}
    checks("g", "", json.dumps(form))
    cases = {
        "Hi": 1,
        "a<<c>f{}</c>b": 1,
        "<c>g": 0,
        "<c>f{": 0,
        "<think><c>g</think>": 1,
        "<think></think><c>g": 0,
    }
    assert {text: int(checks("A", text)) for text in cases} == cases
    checks(
        "g", '{"type": "null"}', json.dumps({"is_reasoning": True, "reasoning_closer": "</think>"})
    )
    assert [checks("A", text) for text in ("null", "Hm.</think>\n\nnull")] == ["0", "1"]


def nested(keyword, depth, inner):
    return inner if depth == 0 else {keyword: nested(keyword, depth - 1, inner)}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (nested("items", 70, {}), "deeper than the limit of 64"),
        ({"description": "a" * 2**20}, "limit of 1 MiB"),
        ({"properties": {str(n): {} for n in range(513)}}, "over 512 keys"),
        ({"prefixItems": [{"title": ""}] * 5000}, "too complex"),
        ({"allOf": [{"anyOf": [{}] * 9}] * 9}, "too complex"),
        ({"pattern": "((a{999}){999}){999}"}, "too complex"),
        ({"$ref": "https://example.invalid/a.json"}, "does not point into the schema"),
        ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no value can satisfy"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no value can"),
        ({"type": "array", "items": False, "minItems": 1}, "no value can satisfy"),
        ({"multipleOf": 3}, "multipleOf cannot be enforced"),
        ({"pattern": "(?=a)"}, "pattern cannot be enforced"),
        ({"uniqueItems": True}, "uniqueItems cannot be enforced"),
        ({"minimum": "1"}, "minimum must be a number"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_schema_that_cannot_serve_is_refused_by_name(checks, schema, message):
    assert message in checks("g", json.dumps(schema))


def test_fuzzed_schemas_never_crash_it_or_lead_nowhere(checks):
    words = [
        b"{}",
        b"[]",
        b"null",
        b"-1e999",
        b"1e-30",
        b'"#"',
        b"\\",
        b"\\ud800",
        b"\xff",
        b"false",
        b"(",
        b"{2,",
        b"[^",
    ]
    compiled = 0
    for seed in range(2500 * EFFORT):
        pick = random.Random(seed)
        text = bytearray(compact(schemas.document(pick)[0]).encode())
        for _ in range(pick.randint(1, 2)):
            start = pick.choice([at + 1 for at, byte in enumerate(text) if byte in b':"'] or [0])
            end = next((at for at in range(start, len(text)) if text[at] in b",]}"), start)
            text[start : pick.choice([start, end])] = pick.choice(
                [*words, compact(schemas.generate(pick, 1)[0]).encode()]
            )
        if checks("G", bytes(text)) == "" and (compiled := compiled + 1) % 4 == 0:
            assert checks("R", seed) != "stuck", text
    assert compiled > 100 * EFFORT


def test_a_damaged_trie_is_refused_or_gives_tokens_that_exist(tmp_path):
    good, pick = pack_vocabulary([b"", b"a", b"ab", b"ab", b'"', b'"a']), random.Random(0)
    for _ in range(25 * EFFORT):
        damaged = bytearray(good)
        for _ in range(2):
            damaged[pick.randrange(16, len(good))] = pick.choice([0, 1, 5, 9, 255])
        (tmp_path / "trie").write_bytes(damaged)
        running = Checks(tmp_path / "trie", 6)
        running("G", "{}")
        answer = running("M", '"')
        assert "damaged" in answer or set(map(int, answer.split())) <= set(range(6))
        running.close()
