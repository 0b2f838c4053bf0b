import pytest

from kernelkiln.model.arch import named
from kernelkiln.model.version import Version
from kernelkiln.toolkits.fit import Requirements, best_release, clashes


@pytest.mark.parametrize(
    ("needs", "release"),
    [
        (Requirements(), "13.0"),
        (Requirements(glibc="2.42"), "13.2"),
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
