"""The profile that `doctor` names for a GPU. Names and generations are from Arm's libGPUInfo."""

from types import SimpleNamespace

import pytest

from skdeploy.boards.recommend import recommend_gpu_profile


def advice(name, subgroup_size=16, is_software=False):
    device = SimpleNamespace(name=name, subgroup_size=subgroup_size, is_software=is_software)
    return recommend_gpu_profile(device)


@pytest.mark.parametrize(
    ("profile", "names"),
    [
        ("valhall3", ["Mali-G57 MC2", "Mali-G68", "Mali-G77", "Mali-G78", "Mali-G78AE"]),
        ("valhall3", ["Mali-G310", "Mali-G510", "Mali-G610 MC4", "Mali-G710", "Mali-LODX"]),
        ("valhall4", ["Mali-G615 MC6", "Mali-G715-Immortalis", "Immortalis-G715", "Mali-TTUX"]),
        ("valhall4", ["Mali-G620", "Mali-G720 MC12", "Immortalis-G720", "Mali-TTIX"]),
        ("valhall4", ["Mali-G625", "Mali-G725", "Mali-G925-Immortalis", "Immortalis-G925"]),
        ("valhall4", ["Mali G1-Ultra", "Mali-G1-Premium MC8", "Mali G1-Pro"]),
        # Some of these older GPUs' names begin as a later one's does.
        (None, ["Mali-G31", "Mali-G51", "Mali-G71", "Mali-G72", "Mali-TGOX", "Mali-T860"]),
    ],
)
def test_a_mali_is_known_by_its_name(profile, names):
    assert {name: advice(name) for name in names} == dict.fromkeys(names, profile)


@pytest.mark.parametrize(
    ("name", "subgroup_size", "profile"),
    [
        ("Mali-G610", None, "valhall3"),
        ("Mali-G610", 8, None),
        ("Mali-G610", 32, None),
        ("NVIDIA GeForce RTX 3060", 32, "desktop-gpu"),
        ("V3D 7.1.7", 16, None),
    ],
)
def test_the_subgroup_size_must_be_the_profiles(name, subgroup_size, profile):
    assert advice(name, subgroup_size) == profile


def test_no_profile_suits_a_software_device_or_none():
    assert advice("llvmpipe", 32, is_software=True) is None
    assert recommend_gpu_profile(None) is None
