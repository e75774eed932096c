import pytest
from tokenizers import Tokenizer as Backend

from skdeploy.deploy.text.turn_end import turn_end_ids
from tests.support.tiny_tokenizers import write_tokenizer

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}END{% endfor %}"


@pytest.mark.parametrize(
    ("byte_level", "template", "expected"),
    [
        (True, TURNS.replace("END", "<|done|>\n"), ["<|done|>"]),
        (False, TURNS.replace("END", " \n<|done|><bos>"), ["<|done|>"]),
        (True, TURNS.replace("END", "\n\n"), []),
        (True, TURNS.replace("END", ".<|done|>"), []),
        (True, "{{ messages[-1].content }}<|done|>", []),
        (True, "{{ raise_exception('One turn only') }}", []),
    ],
)
def test_the_end_of_a_turn_is_found_whatever_its_name(tmp_path, byte_level, template, expected):
    write_tokenizer(tmp_path, byte_level=byte_level)
    backend = Backend.from_file(str(tmp_path / "tokenizer.json"))
    backend.add_special_tokens(["<|done|>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text(template)
    assert turn_end_ids(tmp_path) == [backend.token_to_id(text) for text in expected]
