"""Which targets `arch=` leaves to another tool's commands."""

import random

import pytest

from kernelkiln.compilers.nvcc import flags
from kernelkiln.compilers.nvcc.codes import codes_in
from kernelkiln.frontends.commands.invocation import Invocation
from kernelkiln.frontends.commands.narrowing import Narrowing, NoneFits
from kernelkiln.model.arch import best_for
from kernelkiln.toolkits import spelling


def gencodes(names):
    return [f"-gencode=arch=compute_{name.partition('_')[2]},code={name}" for name in names]


def narrowed(arch, words, environ=(), cwd="/tree"):
    return Narrowing(spelling.parse(arch).targets).of(Invocation(str(cwd), [*words, "-c", "a.cu"]), dict(environ))


def names_in(words):
    return [code.name for code in codes_in(flags.parse(words[1:]), list)]


@pytest.mark.parametrize(
    ("arch", "asked", "kept"),
    [
        ("sm_90", "sm_80 sm_90 sm_100", "sm_90"),
        ("sm_89", "sm_75 sm_80 sm_86 sm_90", "sm_86"),
        ("sm_86", "sm_80 sm_87 sm_90", "sm_80"),
        ("sm_90", "sm_90 sm_90a", "sm_90a"),
        ("Thor", "sm_90 compute_90 sm_100 sm_101a sm_120", "sm_101a"),
        ("H100", "sm_80 sm_90 compute_90", "sm_90 compute_90"),
        ("sm_103", "sm_100a sm_100f sm_120", "sm_100f"),
        ("sm_120", "sm_80 compute_80 sm_90 compute_90 sm_100a", "compute_90"),
        ("8.0;9.0", "sm_75 sm_80 sm_86 sm_90", "sm_80 sm_90"),
        ("8.6+PTX", "sm_75 compute_75 sm_86 sm_90", "compute_75 sm_86"),
    ],
)
def test_what_is_kept(arch, asked, kept):
    assert names_in(narrowed(arch, ["nvcc", *gencodes(asked.split())]).words) == kept.split()


@pytest.mark.parametrize("flag", ["-dc", "-rdc=true", "-dlink"])
def test_a_later_link_gets_all_that_fits(flag):
    words = ["nvcc", flag, *gencodes(["sm_75", "sm_80", "sm_86", "sm_90"])]
    assert names_in(narrowed("sm_86", words).words) == ["sm_80", "sm_86"]


@pytest.mark.parametrize("words", ["-arch=sm_80", "-arch=sm_90a", "-arch=native", "-O3", "-arch=all --dryrun"])
def test_commands_with_nothing_to_choose_stay(words):
    assert narrowed("sm_90", ["nvcc", *words.split()]) is None


def test_targets_in_files_and_variables_go_too(tmp_path):
    (tmp_path / "targets").write_text(" ".join(["-DA", *gencodes(["sm_75", "sm_90"])]))
    (tmp_path / "others").write_text("-DB")
    environ = {"NVCC_APPEND_FLAGS": '-gencode arch=compute_80,code=[sm_80,sm_86] -DC="x y"'}
    found = narrowed("sm_86", ["nvcc", "-optf", "targets", "-optf", "others"], environ, tmp_path)
    assert " ".join(found.words) == "nvcc -gencode arch=compute_80,code=sm_86 -DA -optf others -c a.cu"
    assert found.variables == {"NVCC_APPEND_FLAGS": '-DC="x y"'}


def test_clangs_targets():
    found = narrowed("sm_86", ["clang++", "--offload-arch=sm_75,sm_80", "--cuda-gpu-arch=sm_90", "-O2"])
    assert found.words == ("clang++", "--cuda-gpu-arch=sm_80", "-O2", "-c", "a.cu")


def test_each_gpu_runs_what_it_would_have_run_and_narrowing_again_changes_nothing(supported):
    chance = random.Random(1)
    for _ in range(400):
        names = [chance.choice([sm, sm, sm.replace("sm", "compute")]) for sm in chance.sample(supported, 4)]
        gpus, words = chance.sample([75, 80, 86, 89, 90, 100, 103, 120, 121], 2), ["nvcc", *gencodes(names)]
        arch, before = " ".join(map(str, gpus)), [code.target for code in codes_in(flags.parse(words[1:]), list)]
        try:
            found = narrowed(arch, words)
        except NoneFits:
            assert not any(target.fit(gpu) for target in before for gpu in gpus)
            continue
        if found:
            after = [code.target for code in codes_in(flags.parse(found.words[1:]), list)]
            assert set(after) < set(before)
            assert [best_for(gpu, after) for gpu in gpus] == [best_for(gpu, before) for gpu in gpus]
            assert narrowed(arch, found.words[:-2]) is None
