import pytest

from skdeploy.export.checkpoint import Checkpoint
from skdeploy.export.checkpoint.licence import read_licence
from tests.support import checkpoints


def test_a_real_model_names_its_licence_in_its_card():
    licence = Checkpoint.open(checkpoints.SMOLLM2).licence
    assert licence == b"==== From the model card ====\n\nlicense: apache-2.0\n"


@pytest.mark.parametrize(
    ("card", "fields"),
    [
        ("# A model\n\nlicense: not front matter\n", ""),
        ("---\ntags:\n- x\n---\nlicense: nor this\n", ""),
        ("\ufeff---\r\nlicense:\r\n- mit\r\ntags:\r\n- x\r\n---\r\n", "license:\n- mit\n"),
        (
            "---\nlicense: other\nx: 1\nlicense_name: own\n---",
            "license: other\nlicense_name: own\n",
        ),
    ],
)
def test_only_the_licence_fields_of_a_card_are_kept(tmp_path, card, fields):
    (tmp_path / "README.md").write_bytes(card.encode())
    assert read_licence(tmp_path).partition(b"====\n\n")[2] == fields.encode()


def test_licence_files_are_copied_whole_and_leave_the_fingerprint_alone(tmp_path):
    folder = checkpoints.write(tmp_path / "model")
    before = Checkpoint.open(folder)
    assert before.licence == b""
    (folder / "LICENSE.txt").write_bytes(b"Terms \xa9\n")
    (folder / "NOTICE").write_text("Credit\n")
    Checkpoint.open(folder).copy_text_files(tmp_path)
    assert (tmp_path / "LICENSE").read_bytes() == (
        b"==== From LICENSE.txt ====\n\nTerms \xa9\n\n==== From NOTICE ====\n\nCredit\n"
    )
    assert Checkpoint.open(folder).fingerprint() == before.fingerprint()
