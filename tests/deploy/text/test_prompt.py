"""Prompts, ids and text against what transformers gives."""

import json
import random

import pytest

from skdeploy.deploy.text.detokenizer import Detokenizer
from skdeploy.deploy.text.growing import GrowingText
from skdeploy.deploy.text.prompt import Prompter, opening
from skdeploy.deploy.text.tokenizer import MAX_CHARACTERS
from skdeploy.deploy.text.tools import check_tools
from skdeploy.export.errors import SkdeployError
from tests.support import text_cases
from tests.support.text_cases import TOOLS

REFERENCE = json.loads(text_cases.REFERENCE_FILE.read_bytes())
FORMATS = ["smollm2", "function_gemma", "qwen2", "llama3", "llama2"]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    root, loaded = tmp_path_factory.mktemp("tokenizers"), {}

    def load(name):
        if name not in loaded:
            loaded[name] = Prompter(text_cases.write(name, root))
        return loaded[name]

    return load


def ids_of(case):
    return [int(word) for word in case["ids"].split()]


@pytest.mark.parametrize("name", text_cases.FOLDERS)
def test_raw_text_equals_transformers(load, name):
    for text in text_cases.TEXTS:
        expected = REFERENCE[name][text]
        assert load(name).ids(text, raw=True) == ids_of(expected)
        assert load(name).tokenizer.decode(ids_of(expected)) == expected["text"]


@pytest.mark.parametrize("name", text_cases.FOLDERS)
def test_conversations_equal_transformers(load, name):
    for case, (messages, tools) in text_cases.conversations(name).items():
        expected = REFERENCE[name][case]
        assert load(name).template.render(messages, tools or ()) == expected["text"]
        assert load(name).conversation_ids(messages, tools or ()) == ids_of(expected)


@pytest.mark.parametrize("name", text_cases.FOLDERS)
def test_a_growing_or_edited_text_gets_the_ids_of_a_new_one(load, name):
    tokenizer, seeded, text = load(name).tokenizer, random.Random(name), ""
    rendered = [REFERENCE[name][case]["text"] for case in text_cases.conversations(name)]
    pieces = [*text_cases.TEXTS, *rendered, *tokenizer.special_tokens.values(), " ", "\n", "<"]
    growing = GrowingText(tokenizer)
    for _ in range(150):
        kept = len(text) if seeded.random() < 0.6 else seeded.randint(0, len(text))
        text = text[:kept] + seeded.choice(pieces)[: seeded.choice([3, 40, None])]
        assert growing.encode(text) == tokenizer.encode(text, add_special_tokens=False)


def test_a_growing_text_is_not_tokenised_again_from_its_start(load, monkeypatch):
    tokenizer, lengths = load("smollm2").tokenizer, []
    encode, growing = tokenizer.encode_with_seams, GrowingText(tokenizer)
    monkeypatch.setattr(
        tokenizer, "encode_with_seams", lambda x: lengths.append(len(x)) or encode(x)
    )
    turn = "<|im_start|>user\nTell me one more thing, please.<|im_end|>\n"
    for turns in range(1, 30):
        growing.encode(turn * turns)
    assert max(lengths) <= 2 * len(turn)


@pytest.mark.parametrize("name", ["function_gemma", "llama3", "llama2"])
def test_exactly_one_bos(load, name):
    prompter = load(name)
    text = prompter.tokenizer.special_tokens["bos_token"]
    [bos] = prompter.tokenizer.encode(text, add_special_tokens=False)
    for ids in (
        prompter.ids("hi"),
        prompter.ids("hi", raw=True),
        prompter.ids(text + "hi", raw=True),
    ):
        assert ids[0] == bos and ids.count(bos) == 1


@pytest.mark.parametrize("name", FORMATS)
def test_known_ids_open_every_prompt_and_cover_the_tools(load, name):
    prompter, tools = load(name), TOOLS if name in ("function_gemma", "qwen2", "llama3") else ()
    known = prompter.known_ids(opening("Be brief."), tools)
    for text in text_cases.TEXTS:
        assert prompter.ids(text, system="Be brief.", tools=tools)[: len(known)] == known
    assert ("get_time" if tools else "Be brief.") in prompter.tokenizer.decode(known)


@pytest.mark.parametrize("name", ["function_gemma", "qwen2", "llama3"])
def test_known_ids_after_a_call_open_its_result_too(load, name):
    prompter, ([*asked, result], _) = load(name), text_cases.CONVERSATIONS["tool result"]
    known = prompter.known_ids(asked, TOOLS)
    for turn in (result, {"role": "user", "content": "Never mind."}):
        assert prompter.conversation_ids([*asked, turn], TOOLS)[: len(known)] == known
    assert "Küche" in prompter.tokenizer.decode(known)


def streamed(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer)
    return [*map(detokenizer.add, ids), detokenizer.finish()]


@pytest.mark.parametrize("name", FORMATS)
def test_streamed_text_is_whole_characters_and_adds_up(load, name):
    tokenizer, seeded = load(name).tokenizer, random.Random(0)
    words = [
        "the",
        " ",
        "  ",
        "\n",
        "12",
        "é",
        "日本",
        "🙂",
        "👩‍👩‍👧",
        "<eos>",
        "<|im_end|>",
        "</s>",
    ]
    for _ in range(100):
        ids = tokenizer.encode("".join(seeded.choices(words, k=8)))
        pieces = streamed(tokenizer, ids)
        assert "".join(pieces) == tokenizer.decode(ids)
        assert "\ufffd" not in "".join(pieces) and pieces[-1] == ""


def test_random_bytes_stream_as_they_decode(load):
    tokenizer, seeded = load("qwen2").tokenizer, random.Random(0)
    for _ in range(300):
        ids = seeded.choices(range(300), k=12)  # Some are past the tokenizer's vocabulary.
        assert "".join(streamed(tokenizer, ids)) == tokenizer.decode(ids)


def test_a_character_cut_off_spoils_only_itself(load):
    tokenizer = load("function_gemma").tokenizer
    assert "".join(streamed(tokenizer, tokenizer.encode("é日")[:-2])) == "é\ufffd"


def test_tool_markers_survive_though_special(load):
    text = "<start_function_call>call:f{a:<escape>b<escape>}<end_function_call>"
    tokenizer = load("function_gemma").tokenizer
    assert "".join(streamed(tokenizer, tokenizer.encode(text + "<end_of_turn>"))) == text


def test_a_template_without_tools_gets_our_prompt_unless_the_user_wrote_one(load):
    prompter = load("smollm2")
    text = prompter.tokenizer.decode(prompter.ids("hi", system="Be kind.", tools=TOOLS))
    assert "Be kind.\n\nYou can call these functions:" in text and '"set_light"' in text
    formats = [load(name).call_format(TOOLS).name for name in ("function_gemma", "qwen2", "llama3")]
    assert formats == ["FunctionGemma", "Hermes, Qwen", "Llama 3"]
    system = "You can call set_light and get_time."
    assert prompter.ids("hi", system=system, tools=TOOLS) == prompter.ids("hi", system=system)


@pytest.mark.parametrize(
    ("text", "message"),
    [("caf\udce9", "not valid UTF-8"), ("a" * (MAX_CHARACTERS + 1), "2,000,000")],
    ids=["surrogate", "huge"],
)
def test_bad_prompts_are_refused(load, text, message):
    with pytest.raises(SkdeployError, match=message):
        load("qwen2").ids(text)


def test_a_model_without_a_template_takes_only_plain_text(tmp_path):
    folder = text_cases.write("llama2", tmp_path)
    (folder / "tokenizer_config.json").write_text("{}")
    prompter = Prompter(folder)
    assert prompter.ids("the") == prompter.ids("the", raw=True)
    with pytest.raises(SkdeployError, match="no default chat template"):
        prompter.ids("the", system="Be brief.")


def test_files_saved_on_windows_give_the_same_ids(load, tmp_path):
    folder = text_cases.write("function_gemma", tmp_path)
    for path in folder.iterdir():
        path.write_text(path.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert Prompter(folder).ids("hi", tools=TOOLS) == load("function_gemma").ids("hi", tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("chat_template.jinja", "{{ raise_exception('No system role') }}", "No system role"),
        ("chat_template.jinja", "{% if %}", "chat template"),
        ("chat_template.jinja", "{{ messages.append(1) }}", "unsafe"),
        ("tokenizer.json", '{"model": ', "not a valid tokenizer"),
        ("tokenizer_config.json", "{,}", "not valid JSON"),
        ("tokenizer_config.json", '{"sanitize_control_tokens": true}', "sanitize_control_tokens"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    folder = text_cases.write("llama2", tmp_path)
    (folder / name).write_text(content)
    with pytest.raises(SkdeployError, match=message):
        Prompter(folder).ids("hi")


def test_a_begun_text_keeps_the_space_before_its_next_word(tmp_path):
    tokenizer = Prompter(text_cases.write("llama2", tmp_path)).tokenizer
    begun, whole = tokenizer.encode("on"), tokenizer.encode("on the")
    detokenizer = Detokenizer(tokenizer, begun[-1:])
    assert "".join(map(detokenizer.add, whole[len(begun) :])) == " the"


def test_only_a_whole_word_of_the_system_prompt_names_a_tool(tmp_path):
    def lists_tools(system):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]
        return "You can call" in prompter.render(messages, check_tools([{"name": "search"}]))

    prompter = Prompter(text_cases.write("smollm2", tmp_path))
    assert lists_tools("You do research.") and not lists_tools("Use search(query).")


def test_smollm2_splits_off_digits_as_it_did_in_training(load):
    assert load("smollm2").ids("Total:  42", raw=True) == [17647, 42, 256, 36, 34]


def test_a_tool_may_hold_what_no_prompt_shows(load):
    tools, turn = check_tools(TOOLS), [{"role": "user", "content": "Hi"}]
    beside = [{**tool, "run": print} for tool in tools]
    within = [{**tool, "function": {**tool["function"], "run": print}} for tool in tools]
    assert load("smollm2").render(turn, check_tools(beside)) == load("smollm2").render(turn, tools)
    for name in ("smollm2", "qwen2"):
        with pytest.raises(SkdeployError, match="holds a value that JSON cannot"):
            load(name).render(turn, check_tools(within))
