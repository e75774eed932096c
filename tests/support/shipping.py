"""What the tests of pushing and running on a board share."""

from skdeploy.boards.protocol import Request
from skdeploy.deploy.bundles.bundle import FileEntry
from skdeploy.deploy.device.session import run_request
from skdeploy.deploy.release.connection import connect
from tests.support import checkpoints
from tests.support.bundles import copy_of


def assert_answers(deployment):
    """The deployment of a tiny f32 model gives transformers' tokens."""
    case = checkpoints.reference(deployment.bundle.manifest.model_type)[0]
    expected = list(case.token_ids[:6])
    assert list(run_request(deployment, Request(case.prompt_ids, len(expected)))) == expected


def assert_runs(bundle, device, **options):
    with connect(bundle, device, **options) as deployment:
        assert_answers(deployment)


def with_file(bundle, folder, name, data):
    """A valid copy of `bundle` that holds `data` as `name`."""
    path = copy_of(bundle, folder).folder / name
    path.write_bytes(data)
    files = bundle.manifest.files | {name: FileEntry.of(path)}
    bundle.manifest.model_copy(update={"files": files}).write(folder)
    return type(bundle).open(folder)


def flip_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1000])


def stored(folder, bundle, name="model.vmfb"):
    """Where a board whose remote folder is `folder` keeps one of a bundle's files."""
    return folder / "files" / bundle.manifest.files[name].sha256 / name
