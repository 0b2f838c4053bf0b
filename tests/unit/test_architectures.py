import random
from pathlib import Path

import pytest

from kernelkiln.base.errors import KilnError
from kernelkiln.model.arch import Target, adapt, named
from kernelkiln.model.version import Version
from kernelkiln.toolkits import spelling
from kernelkiln.toolkits.toolkit import Toolkit
from kernelkiln.toolkits.torch import Torch

ROWS = [
    line.split("\t") for line in (Path(__file__).parent / "data/arch-spellings.tsv").read_text("utf-8").splitlines()[1:]
]


def read(text, **options):
    return " ".join(map(str, spelling.parse(text, **options).targets))


def resolved(text, version, supported):
    targets, notes = Toolkit("nvcc", "", "", version, version, supported, (), (), "").resolve(spelling.parse(text))
    return " ".join(map(str, targets)), notes


@pytest.mark.parametrize(
    ("typed", "means"),
    [row for row in ROWS if row[1].startswith("sm_")]
    + [
        ("90-virtual", "compute_90"),
        ("compute_120", "compute_120"),
        ("80-real;80-virtual", "sm_80+PTX"),
        ("[8.0, 8.6]", "sm_80 sm_86"),
        ("NVIDIA H100 PCIe", "sm_90a"),
        ("Ampere;9.0 + ptx", "sm_80 sm_86 sm_90+PTX"),
        ("-gencode=arch=compute_80,code=[sm_80,compute_80]", "sm_80+PTX"),
    ],
)
def test_spellings(typed, means):
    assert read(typed) == means


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("8.0a", "only 9.0 and newer have an a form"),
        ("sm_90f", "f starts at 10.0"),
        ("gfx90a", "AMD"),
        ("10.0a;banana", "'banana' is not an architecture"),
        ("native", "there is none; name one"),
        ("blackwell", "choose from sm_100a"),
        ("hoper", "did you mean 'hopper'"),
        (";", "names no architecture"),
        ("8" * 5000, "limit"),
    ],
)
def test_mistakes(typed, says):
    with pytest.raises(KilnError, match=says):
        spelling.parse(typed)


def test_names_that_depend_on_the_project_or_the_machine():
    assert read("Blackwell", groups={"blackwell": ["sm_100a", "12.0a"]}) == "sm_100a sm_120a"
    assert read("native", gpus=lambda: [90, 86, 90]) == "sm_86 sm_90a"


def test_the_toolkit_has_the_last_word(supported):
    assert resolved("all-major", "13.0", supported)[0] == "sm_75 sm_80 sm_90 sm_100 sm_110 sm_120"
    assert resolved("sm_101a", "13.0", supported) == ("sm_110a", ["CUDA 13.0 calls sm_101a sm_110a"])
    with pytest.raises(KilnError, match=r"dropped sm_70; use CUDA 12\.9"):
        resolved("sm_70", "13.0", supported)
    with pytest.raises(KilnError, match=r"needs CUDA 12\.9"):
        resolved("sm_100f", "12.8", ("sm_100", "sm_100a"))


def test_order_repeats_and_separators_never_matter(supported):
    chance = random.Random(1)
    for _ in range(300):
        chosen = sorted(map(named, chance.sample(supported, chance.randint(1, 5))))
        forms = ("sm_{0}{1}{2}", "{0}.{1}{2}", "{0}{1}{2}", "SM{0}{1}{2}", "'{0}.{1}{2}'")
        words = [chance.choice(forms).format(*divmod(t.number, 10), t.suffix) for t in chosen + chosen[:1]]
        chance.shuffle(words)
        assert list(spelling.parse(chance.choice([";", " ", ", ", "；", "\n"]).join(words)).targets) == chosen


def test_any_text_gives_targets_or_our_error():
    chance = random.Random(2)
    pieces = ["sm_", "9", "0", ".", "a", "f", "+PTX", ";", " ", "compute_", "-real", "rtx", "=", "٣", "²", "\0", "all"]
    outcomes = set()
    for _ in range(3000):
        try:
            request = spelling.parse("".join(chance.choices(pieces, k=chance.randint(0, 6))))
        except KilnError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert request.targets or request.every
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("target", "gpu", "fit"),
    [
        ("sm_80", 89, "cubin"),
        ("sm_86", 80, None),
        ("sm_80", 87, None),
        ("sm_80", 90, None),
        ("sm_80+PTX", 120, "ptx"),
        ("sm_100a", 103, None),
        ("sm_100f", 103, "cubin"),
        ("sm_100f", 110, None),
        ("sm_90a+PTX", 100, None),
        ("sm_101", 110, "cubin"),
        ("sm_101a", 110, "cubin"),
        ("sm_110f", 101, "cubin"),
        ("sm_101f+PTX", 103, None),
        ("sm_100", 101, None),
        ("compute_101", 103, "ptx"),
    ],
)
def test_which_gpus_a_target_runs_on(target, gpu, fit):
    assert named(target).fit(gpu) == fit


@pytest.mark.parametrize(("cuda", "fit"), [("", "ptx"), ("13.1.80", "ptx"), ("13.2.51", "cubin"), ("14.0", "cubin")])
def test_orin_runs_other_ampere_cubins_from_cuda_13_2(cuda, fit):
    assert [named(target).fit(87, cuda) for target in ("sm_80+PTX", "sm_86+PTX", "sm_89")] == [fit, fit, None]
    assert named("sm_87").fit(89, cuda) is None


def test_cubins_run_where_pytorchs_tables_say():
    cuda = pytest.importorskip("torch.cuda")
    if not hasattr(cuda, "DEVICE_REQUIREMENT"):
        pytest.skip("this PyTorch has no such table")
    newer = getattr(cuda, "DEVICE_REQUIREMENT_POST_JETSON_SBSA_UNIFICATION", {})
    for version, table in (("13.0", cuda.DEVICE_REQUIREMENT), ("13.2", {n: newer[n] for n in newer if n >= 75})):
        pairs = [(code, gpu) for code in table for gpu in cuda.DEVICE_REQUIREMENT]
        differing = {(code, gpu) for code, gpu in pairs if bool(Target(code).fit(gpu, version)) != (gpu in table[code])}
        # PyTorch 2.13 has Thor's renaming in one direction only, and 2.14 in both.
        assert differing <= {(110, 101)}


@pytest.mark.parametrize(
    ("asked", "needs", "built"),
    [
        ("sm_120", "sm_120a", "sm_120a"),
        ("sm_103", "sm_100f", "sm_103f"),
        ("sm_103a", "sm_100f", "sm_103a"),
        ("sm_100f", "sm_100a", None),
        ("sm_100a", "sm_90a", None),
        ("sm_90a", "sm_80", "sm_90a"),
        ("sm_75", "sm_80", None),
        ("sm_110", "sm_101a", "sm_110a"),
        ("sm_101f", "sm_110f", "sm_101f"),
        ("sm_101", "sm_110", "sm_101"),
        ("sm_101a", "sm_100f", None),
    ],
)
def test_needs(asked, needs, built, supported):
    assert adapt(named(asked), [named(needs)], supported) == (built and named(built))


def test_a_suffixed_target_asks_for_no_plain_ptx():
    assert Target(120, "a").gencode() == ["-gencode", "arch=compute_120a,code=sm_120a"]


def test_versions_compare_as_numbers():
    assert Version("12.10") > "12.9"
    assert Version("13.0.88") == "13.0"


def test_pytorch_must_share_the_cuda_major():
    assert "cuda=12.8" in Torch("", "2.9", "12.8", True).conflict(Version("13.0"))
    assert Torch("", "2.9", "13.1", True).conflict(Version("13.0")) is None


@pytest.mark.parametrize(
    ("variable", "text", "targets"),
    [
        ("CUDAARCHS", "80", "sm_80+PTX"),
        ("CUDAARCHS", "75-real;90a-real;86", "sm_75 sm_86+PTX sm_90a"),
        ("TORCH_CUDA_ARCH_LIST", "8.0", "sm_80"),
        ("TORCH_CUDA_ARCH_LIST", "Ampere;Hopper", "sm_80 sm_86+PTX sm_90+PTX"),
        ("TORCH_CUDA_ARCH_LIST", "Ampere+Tegra", "sm_87"),
        ("the command line", "80 hopper", "sm_80 sm_90a"),
        ("the command line", "RTX A5000, A16, RTX 5050", "sm_86 sm_120a"),
    ],
)
def test_other_tools_variables_mean_what_those_tools_say(variable, text, targets):
    assert " ".join(map(str, spelling.parse_variable(variable, text, {}, tuple).targets)) == targets
