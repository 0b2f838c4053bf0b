import pytest

from kernelkiln.model.arch import named
from kernelkiln.model.version import Version
from kernelkiln.toolkits.fit import Requirements, best_release, clashes
from kernelkiln.toolkits.libraries import requirement


@pytest.mark.parametrize(
    ("needs", "release"),
    [
        (Requirements(), "13.0"),
        (Requirements(glibc="2.42"), "13.2"),
        (Requirements(glibc="2.41", torch_cuda="12.8"), None),
        (Requirements([named("sm_70")], glibc="2.40"), "12.9"),
        (Requirements([named("sm_70")], glibc="2.41"), None),
        (Requirements(clang=21), "13.1"),
        (Requirements(clang=23), None),
        (Requirements(torch_cuda="13.5"), "13.5"),
        (Requirements(gcc=16), "13.4"),
        (Requirements([named("sm_107")]), "13.4"),
        (Requirements([named("sm_70")]), "12.9"),
        (Requirements(driver="12.4"), "12.9"),
        (Requirements(torch_cuda="12.8"), "12.8"),
    ],
)
def test_the_toolkit_to_fetch_suits_the_machine(needs, release):
    assert best_release(needs) == release


def test_a_clash_is_named_with_its_way_out():
    needs = Requirements([named("sm_70")], glibc="2.42")
    assert best_release(needs) is None
    assert "clashes with the headers of glibc 2.42; add cuda=13.2" in clashes(Version("12.9"), needs)[0]
    assert "glibc 2.41; add cuda=13.0" in clashes(Version("12.9"), Requirements(glibc="2.41"))[0]
    assert clashes(Version("12.9"), Requirements(clang=20)) == [
        "CUDA 12.9 takes clang 19 at most, and this is 20; add cxx=clang++-19"
    ]


@pytest.mark.parametrize(
    ("soname", "cuda", "required"),
    [
        ("libcufile.so.0", 13, "nvidia-cufile==1.*"),
        ("libcufile.so.0", 12, "nvidia-cufile-cu12"),
        ("libcufile.so.0", 11, None),
        ("libcufft.so.12", 13, "nvidia-cufft==12.*"),
        ("libcudnn.so.9", 12, "nvidia-cudnn-cu12==9.*"),
        ("libcublas.so.14", 14, "nvidia-cublas"),
    ],
)
def test_a_wheel_is_required_by_its_own_version(soname, cuda, required):
    assert requirement(soname, cuda) == required
