"""Mistakes, as the real compilers report them."""

import json
import re
import shlex
import shutil
import subprocess

import pytest

from kernelkiln.model.arch import named
from kernelkiln.report.diagnoses import Situation, advise
from support.projects import DEMO, HEADER, manifest

MANIFEST, FILL = "kernels/fill/kernel.toml", "kernels/fill/fill.cuh"


def test_a_missing_suffix_names_the_instruction_and_the_line_to_write(empty):
    shutil.copytree(DEMO, empty.root, dirs_exist_ok=True)
    needs = 'arch = ["sm_100f", "sm_120a"]'
    empty.edit("kernels/fp4/kernel.toml", needs, 'arch = ["sm_80"]')
    output = empty.run("scons", "arch=sm_120", "-j", "auto", fails=True)
    assert len(output.splitlines()) <= 30
    assert re.search(r"ptxas error: .*e2m1x2", output)
    empty.edit("kernels/fp4/kernel.toml", 'arch = ["sm_80"]', re.search(r"arch = \[.*\]", output)[0])
    assert empty.scons("arch=sm_120").compiled == 4


def test_one_bad_instance_of_eight_is_named_and_the_others_build(project):
    project.write({MANIFEST: manifest(range(8))}).edit(
        FILL, "return N;", 'static_assert(N != 5, "not five"); return N;'
    )
    output = project.scons("fuse=8", "-k", "arch=9.0a", fails=True)
    assert "fill_5 (n=5) of kernels/fill/kernel.toml does not compile for sm_90a" in output
    assert ("not five" in output, output.compiled) == (True, 7)
    assert "not five" in (project.root / re.search(r"Full log: (.*)", output)[1]).read_text()
    alone = project.run(*shlex.split(re.search(r"Rebuild it alone: (.*)", output)[1]), fails=True)
    assert "1 to compile" in alone
    assert "not five" in alone


def test_splitting_finds_the_instance_that_the_text_does_not_name(project):
    large = "__shared__ volatile int s[N == 3 ? 20000 : 1]; s[*out] = 1; out[threadIdx.x] = s[0];"
    project.edit(FILL, "out[threadIdx.x] = N * 1001;", large)
    output = project.scons("fuse=4", fails=True)
    assert "fill_3 (n=3)" in output
    assert "uses too much shared data" in output
    assert "78 KiB of static shared memory, and the limit is 48 KiB" in output


def test_a_deep_template_error_is_cut(project):
    deep = "template <int N> struct Deep { static const int missing = Deep<N - 1>::missing; };\n"
    project.write(
        {FILL: deep + "template <> struct Deep<-40> {};\n" + HEADER.replace("return N;", "return Deep<N>::missing;")}
    )
    output = project.scons("fuse=4", fails=True)
    assert 'has no member "missing"' in output
    assert "lines cut]" in output
    assert len(output.splitlines()) <= 30


@pytest.mark.parametrize(
    ("code", "environ", "original", "advice"),
    [
        ("#include <cutlass/cutlass.h>", {}, "No such file", 'Set cutlass = "4.2"'),
        ('#include "fil.cuh"', {}, "No such file", "did you mean 'fill.cuh'"),
        ("int lost(); static int used = lost();", {}, "undefined reference", "Nothing defines lost()"),
        (
            "extern __device__ int far(); static __global__ void k(int* p) { *p = far(); }",
            {},
            "Unresolved extern",
            "rdc = true",
        ),
        ("int wrong = ;", {}, "expected an expression", "share does not compile"),
        ("", {"NVCC_APPEND_FLAGS": "-gencode arch=compute_35,code=sm_35"}, "Unsupported gpu", "has no sm_35"),
        ("", {"NVCC_APPEND_FLAGS": "-U__GNUC__ -D__GNUC__=99"}, "unsupported GNU version", "add cxx=g++-"),
    ],
    ids=["library", "header", "symbol", "device-symbol", "shared", "architecture", "host-compiler"],
)
def test_diagnoses(project, code, environ, original, advice):
    output = project.write({FILL: f"{code}\n{HEADER}"}).scons("fuse=4", fails=True, **environ)
    assert original in output
    assert advice in output


@pytest.mark.parametrize(
    "instruction",
    [
        "cvt.rn.satfinite.e2m1x2.f32 b, f, f;",
        "wgmma.fence.sync.aligned;",
        "tcgen05.fence::before_thread_sync;",
        "setmaxnreg.dec.sync.aligned.u32 64;",
        "redux.sync.min.f32 f, f, 1;",
    ],
)
def test_the_targets_that_are_advised_are_those_that_work(toolkit, tmp_path, instruction):
    def assemble(sm):
        version = "8.8" if toolkit.version < "13" else "9.0"
        body = f".visible .entry k() {{ .reg .b8 b; .reg .f32 f; {instruction} ret; }}"
        (tmp_path / "k.ptx").write_text(f".version {version}\n.target {sm}\n.address_size 64\n{body}\n")
        return subprocess.run(
            [f"{toolkit.bin}/ptxas", f"-arch={sm}", "k.ptx"], cwd=tmp_path, capture_output=True, text=True
        )

    candidates = [sm for sm in toolkit.supported if 90 <= named(sm).number != 107]
    advice = advise(assemble("sm_120").stderr, Situation(toolkit.version, candidates))
    assert re.findall(r"sm_\w+", advice[0]) == [sm for sm in candidates if assemble(sm).returncode == 0]


def test_a_mixed_toolkit_fails_before_any_compile(fake):
    assert "mix of versions: nvcc 13.0.1, ptxas 13.2.1" in fake.behave(ptxas_version="13.2").scons(fails=True)
    assert fake.compiles() == []


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["arch=10.0a;banana"], "(from the command line): 'banana' is not an architecture"),
        (["arhc=9.0"], "did you mean 'arch'"),
        (["cuda=/nowhere"], "has no nvcc"),
        (["cxx=no-such-compiler"], "was not found"),
        (["launcher=no-such-launcher"], "was not found"),
        (["only=fil*x"], "matches no instance"),
        (["usage=nothing.log"], "cannot read"),
        (["usage=SConstruct"], "not a usage log"),
        (["build=SConstruct"], "SConstruct"),
        (["build=a,b"], "cannot take the ','"),
        (["shard=1/2", "cache=off"], "add cache=FOLDER"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_bad_variables(project, words, says):
    assert says in project.scons(*words, fails=True)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["plna"], "did you mean 'plan'"),
        (["plan", "sm_90a"], "not a variable"),
        (["report"], "run scons first"),
        (["audit"], "run scons first"),
        (["audit", "SConstruct"], "not a valid wheel"),
        (["cache", "export"], "export FILE"),
        (["cache", "import", "none.tgz"], "No such file"),
        (["matrix"], "has no cell"),
        (["init"], "already has"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_commands(project, words, says):
    assert says in project.kiln(*words, fails=True)


def test_doctor_works_outside_a_project(empty, fake_gpus):
    output = empty.kiln("doctor", **fake_gpus(""))
    assert "compiled, not run" in output and "then took it from the cache" in output
    assert all(
        re.search(f"^{topic} ", output, re.MULTILINE) for topic in ("memory", "cores", "toolkit", "GPUs", "PyTorch")
    )
    assert "kernelkiln init" in empty.kiln("plan", fails=True)


def test_doctor_tabulates_the_project_and_fails_on_a_fault(project, fake_gpus):
    project.write({MANIFEST: manifest(more='arch = ["sm_120a"]')})
    found = project.json("doctor", "arch=8.0 12.0", **fake_gpus(""))
    assert found["families"] == {"fill": {"sm_80": "needs sm_120a", "sm_120": "4 instances as sm_120a"}}
    broken = project.write({MANIFEST: "cal = 1"}).json("doctor", "cxx=none", fails=True)
    assert [finding["topic"] for finding in broken["findings"] if not finding["ok"]] == ["project", "host compiler"]
    assert "did you mean 'call'" in json.dumps(broken)
