import pytest

from skdeploy.boards.flags import compiler_flags
from skdeploy.boards.profile import load_profile, profile_names
from skdeploy.boards.target import check_target, try_flags
from skdeploy.export.errors import SkdeployError

OWN = 'extends = "rpi4"\ndescription = "Küche"\nthreads = 2\ndevice = "pi@kitchen"\n'


def load(folder, content, name="mine.toml"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_profile(folder / name)


@pytest.mark.parametrize("name", profile_names())
def test_the_compiler_takes_each_profile_without_a_warning(tmp_path, name):
    profile = load_profile(name)
    assert try_flags(compiler_flags(profile)) == (0, "")
    assert load(tmp_path, profile.to_toml(), f"{name}.toml") == profile


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('extends = "rpi4"\ncpu = "Cortex-A72"', r"'cpu' is 'Cortex-A72'.*mean 'cortex-a72'"),
        ('extends = "arm32"\ncpu = "a7"', r"'cpu' is 'a7', which is not an armv7 core"),
        ('extends = "valhall4"\n[gpu]\ntarget = "mali-g610"', r"'gpu.target' is 'mali-g610'"),
        ('extends = "rpi4"\ncompiler_flags = ["--iree-opt-levl=O2"]', r"mean '--iree-opt-level"),
    ],
)
def test_a_target_that_the_compiler_does_not_know(tmp_path, content, message):
    with pytest.raises(SkdeployError, match=f"(?s)profile mine.*{message}"):
        check_target(load(tmp_path, content))


def test_a_known_core_passes_though_the_compiler_remarks_on_it(tmp_path):
    profile = load(tmp_path, 'extends = "arm32"\ncpu = "cortex-a7"')
    assert try_flags(compiler_flags(profile))[0] == 0
    check_target(profile)


def test_extends_overrides_keys_merges_the_gpu_and_adds_flags(tmp_path):
    (tmp_path / "sub").mkdir()
    load(tmp_path, 'extends = "valhall3"\ncompiler_flags = ["--a"]\nmemory_mb = 512', "base.toml")
    text = 'extends = "../base.toml"\ncompiler_flags = ["--b"]\n[gpu]\nmax_binding_bytes = 4096'
    profile = load(tmp_path / "sub", text)
    assert (profile.name, profile.memory_mb, profile.backend) == ("mine", 512, "vulkan")
    assert tuple(profile.gpu.model_dump().values()) == ("valhall3", 16, 4096)
    assert compiler_flags(profile)[-2:] == ["--a", "--b"]


def test_fewer_features_drop_the_core_that_would_bring_them_back(tmp_path):
    assert load(tmp_path, 'extends = "rpi5"\nthreads = 1').cpu == "cortex-a76"
    assert load(tmp_path, 'extends = "rpi5"\ncpu_features = ["neon"]').cpu == "generic"


@pytest.mark.parametrize(
    "content", [OWN.encode("utf-8-sig"), OWN.replace("\n", "\r\n").encode(), OWN.strip().encode()]
)
def test_files_as_windows_saves_them(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, OWN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (OWN + "memory = 1", r"unknown key 'memory'\. Did you mean 'memory_mb'\?"),
        ('extends = "valhall4"\n[gpu]\nsubgroup = 8', r"'gpu.subgroup'.*'gpu.subgroup_size'"),
        ('extends = "valhall4"\nsubgroup_size = 8', r"Did you mean 'gpu.subgroup_size'"),
        ('extends = "rpi4"\nthreads = 0', r"'threads' is 0, but should be greater than 0"),
        ('extends = "rpi4"\nthreads = true', r"'threads' is True"),
        ('extends = "rpi4"\ncpu_features = "neon"', r"should be a list"),
        ('extends = "rpi4"\ncpu_features = ["neon", "dotpod"]', r"Did you mean 'dotprod'"),
        ('extends = "arm32"\ncpu_features = ["neon"]', r"lacks vfp4, fp16"),
        ('extends = "rip4"', r"'extends' is wrong.*Did you mean 'rpi4'"),
        ('extends = "mine.toml"', r"circle"),
        ('arch = "arm"', r"'arch' is 'arm', but should be 'x86_64'"),
        ('arch = "aarch64"\nbackend = "vulkan"', r"needs a \[gpu\] table"),
        ("", r"'arch' is missing"),
        ("threads = ", r"not valid TOML"),
        ('extends = "rpi4"\nthreads\xa0= 2\n', r"\nThe line is 'threads\\xa0= 2'"),
        ('extends = "rpi4"\nthreads = "2"', r"whole number, without quotes"),
        ('extends = "valhall4"\n[gpu]\ndevice = "pi"', r"'device' belongs above the line \[gpu\]"),
        (OWN.encode("utf-16"), r"not UTF-8"),
        (OWN.encode("cp1252"), r"not UTF-8"),
        (b"#" * 2_000_000, r"larger than 1 MB"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(SkdeployError, match=rf"mine\.toml.*{message}"):
        load(tmp_path, content)


def test_a_mistake_in_a_parent_names_the_parent(tmp_path):
    (tmp_path / "base.toml").write_text("thraeds = 1")
    with pytest.raises(SkdeployError, match=r"base\.toml: unknown key 'thraeds'"):
        load(tmp_path, 'extends = "base.toml"')


def test_an_unknown_board():
    with pytest.raises(SkdeployError, match="Did you mean 'valhall4'"):
        load_profile("valhal4")
    with pytest.raises(SkdeployError, match="no profile file"):
        load_profile("absent.toml")
