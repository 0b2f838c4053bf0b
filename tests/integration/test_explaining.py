"""What a run says of its compiles and their kernels."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from kernelkiln.compilers.contents import read_contents
from kernelkiln.compilers.nvcc.ptxas import parse_resources
from support.projects import Project, manifest, wait_until

KERNELS = """
    template <class T, int N> __global__ void __launch_bounds__(1024, 2) hold(T* p) {
      T v[N];
      for (int i = 0; i < N; ++i) v[i] = p[i * 33];
      __syncthreads();
      for (int i = 0; i < N; ++i) p[i] = v[i] * v[N - 1 - i];
    }
"""
HOLDING = '#include "kernels.h"\n#include "size.h"\nvoid f(float* p) { hold<float, 2><<<1, 1>>>(p); }\n'
HOLDING += "__global__ void __launch_bounds__(1024, 2) sized(float* p) {" + KERNELS.partition("{")[2].replace(
    "T v", "float v"
)
NVCC = ("nvcc", "-arch=sm_80", "-c", "a.cu")


@pytest.fixture
def tree(empty, toolkit):
    empty.environ["PATH"] = f"{toolkit.bin}:{empty.environ['PATH']}"
    return empty.write({"a.cu": HOLDING, "kernels.h": KERNELS, "size.h": "constexpr int N = 2;\n"})


def result_of(tree, *words, **environ):
    """Standard output holds the JSON and nothing else."""
    command = [sys.executable, "-m", "kernelkiln", "run", "--json", *words]
    return json.loads(subprocess.run(command, cwd=tree.root, env=tree.environ | environ, capture_output=True).stdout)


def why(tree, *words, **environ):
    (file,) = result_of(tree, *words, **environ)["files"]
    return file["why"]["text"] if file["why"] else file["outcome"]


def test_a_miss_names_what_differed(tree):
    assert why(tree, "--", "sh", "-c", f"echo noise; {' '.join(NVCC)}") == "it is not built yet"
    assert why(tree, "--", *NVCC) == "from the cache"
    report = tree.json("report")
    assert report["jobs"] == [] and [(row["name"], row["kernels"]) for row in report["instances"]] == [("a.cu", 2)]
    tree.write({"size.h": "constexpr int N = 2; // edited\n"})
    assert why(tree, "--", *NVCC) == "size.h changed"
    assert why(tree, "--", *NVCC, "-DONE=1") == "its flags changed: -DONE=1 is new"
    assert why(tree, "--", *NVCC, "-DONE=1", CPATH="/more") == "CPATH changed"
    assert why(tree, "cache=off", "--", *NVCC) == "the cache is off"


def test_a_miss_in_another_copy_names_the_path(empty):
    copy = Project(empty.root.with_name("copy"), empty.environ)
    shutil.copytree(empty.write({"a.c": "int a;\n"}).root, copy.root)
    for words, said in (
        (["-g"], f"its folder changed to {copy.root}"),
        (["-DROOT=$PWD"], f"became -DROOT={copy.root}"),
    ):
        command = ["--", "sh", "-c", f"gcc -c a.c {words[0]}"]
        empty.kiln("run", *command)
        shutil.rmtree(copy.root / "state", ignore_errors=True)
        assert said in why(copy, "build=state", *command)


def test_refusals_are_counted_by_cause_and_remembered(tree, needs):
    needs("ninja")
    names, same = ("a", "b", "c"), '#include "kernels.h"\nstatic int same() { return 1; }\n'
    tree.write({f"{name}.cu": f"{same}int only_in_{name}() {{ return same(); }}\n" for name in names})
    edges = "".join(f"build {name}.o: cu {name}.cu\n" for name in names) + "  more = -G\n"
    tree.write({"build.ninja": f"rule cu\n  command = nvcc -arch=sm_80 $more -c $in -o $out\n{edges}"})
    output = tree.kiln("run", "fuse=2", "verbose=1", "--", "ninja")
    assert re.search(r"not fused, 2 files: fusing could change its meaning: .*same", output)
    assert "c.cu [sm_80], not fused: -G prevents fusing" in output
    assert "why compiled, 3 files: it is not built yet" in output and tree.json("report")["retries"] == 0
    again = result_of(tree, "fuse=2", "time_trace=1", "--", "sh", "-c", "rm a.o b.o && ninja")
    assert again["causes"]["not_fused"] == {"an earlier build found that it cannot be fused": 2}


def test_an_edit_shows_its_spills_and_a_limit_fails_the_build(tree):
    tree.kiln("run", "max_spills=0", "--", *NVCC)
    tree.write({"size.h": "constexpr int N = 64;\n"})
    (line,) = re.findall("kernelkiln: kernel .*", tree.kiln("run", "--", *NVCC))
    assert re.search(r"sized \[sm_80\] in a.cu: registers \d+ -> 32, spilled bytes 0 -> [1-9]\d*, bytes of code", line)
    assert "exceeded by 1 kernel" in tree.kiln("report", "max_spills=4", fails=True)
    (tree.root / "a.o").unlink()
    assert "sized [sm_80] in a.cu spills" in tree.kiln("run", "max_spills=4", "--", *NVCC, fails=True)
    assert not (tree.root / "a.o").exists()
    assert "exceeded by 1 kernel" in tree.kiln("run", "max_spills=4", "--", *NVCC, "--keep", fails=True)


def test_the_same_for_manifests_also_when_nothing_is_compiled(project):
    header = KERNELS + "template <int N> int fill(int* out) { hold<float, N><<<1, 1>>>((float*)out); return 0; }\n"
    project.write({"kernels/fill/fill.cuh": header, "kernels/fill/kernel.toml": manifest([64])}).scons()
    assert "hold<float, 64> [sm_80] in fill_64 spills" in project.scons("max_spills=0", fails=True)
    project.edit("kernels/fill/fill.cuh", "1024, 2", "128, 1")
    assert re.search(r"in fill_64: registers 32 -> \d+, spilled bytes \d+ -> 0", project.scons("max_spills=0"))
    project.write({"kernels/fill/kernel.toml": manifest([64], "defines.A = 1")})
    assert "its flags changed: -DA=1 is new" in project.scons("-n")


@pytest.mark.parametrize("more", [["-compress-mode=size", "-lineinfo"], ["-rdc=true"]], ids=["compressed", "rdc"])
def test_kernels_figures_are_those_that_ptxas_prints(tree, more):
    tree.write(
        {"a.cu": KERNELS + "".join(f"void f({t}* p) {{ hold<{t}, 64><<<1, 1>>>(p); }}" for t in ("char", "long"))}
    )
    for arch in ("75", "90a", "100f")[: 1 if "-rdc=true" in more else 3]:
        target = f"-gencode=arch=compute_{arch},code=sm_{arch}"
        said = parse_resources(tree.run("nvcc", target, *more, "-Xptxas", "-v", "-c", "a.cu"))
        read = {k.name: (k.arch, k.registers, k.spill_bytes) for k in read_contents(tree.root / "a.o").kernels}
        assert read == {name: (f"sm_{arch}", told.registers, told.spill_bytes) for name, told in said.items()}
        assert any(told.spill_bytes for told in said.values())


def test_a_trace_names_the_template_and_the_header_and_changes_no_object(tree):
    leaves = """
        template <int D, long P> struct Leaves { enum { n = Leaves<D - 1, 2 * P>::n + Leaves<D - 1, 2 * P + 1>::n }; };
        template <long P> struct Leaves<0, P> { enum { n = 1 }; };
    """
    tree.write({"a.cu": f"#include <map>\n{leaves}__global__ void count(int* x) {{ *x = Leaves<13, 1>::n; }}\n"})
    tree.kiln("run", "--", *NVCC)
    plain, untraced = (tree.root / "a.o").read_bytes(), tree.json("report")
    assert "map" in untraced["headers"] and not untraced["templates"]
    assert {"preprocess", "cudafe++", "cicc's front end", "host compile"} <= set(untraced["steps"])
    assert why(tree, "time_trace=1", "--", *NVCC) == "time_trace=1 asks for a compile"
    report = tree.json("report")
    assert next(iter(report["templates"])) == "Leaves" and "map" in report["headers"] and "count" in report["assembled"]
    assert (tree.root / "a.o").read_bytes() == plain


def test_a_launchers_report_is_found_from_the_source_folder(tree, needs):
    needs("ninja")
    launcher = f"{sys.executable} -m kernelkiln launch"
    tree.write({"out/build.ninja": f"rule cu\n  command = {launcher} nvcc -c $in -o $out\nbuild a.o: cu ../a.cu\n"})
    tree.run("ninja", "-C", "out")
    wait_until(lambda: "a.cu" in tree.kiln("report", fails=None))
    assert "KERNELKILN_TIME_TRACE=1" in open(tree.json("report")["page"]).read()  # noqa: SIM115


def test_known_errors_get_their_advice(tree):
    tree.write({"a.cu": '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }\n'})
    output = tree.kiln("run", "--", "nvcc", "-arch=sm_90", "-c", "a.cu", fails=True)
    (advised,) = re.findall(r"(-gencode) (\S+), or", output)
    tree.run("nvcc", *advised, "-c", "a.cu")


def test_the_report_shows_no_password_and_survives_a_removed_folder(empty):
    script = 'mkdir gone; cd gone; rmdir ../gone; gcc -c a.c; cd "$1"; gcc -c a.c'
    words = ["sh", "-c", script, "--index-url=https://me:secret@host/simple", empty.root]
    assert "compiled 1 file" in empty.write({"a.c": "int a;\n"}).kiln("run", "--", *words)
    assert empty.json("report")["command"][3] == "--index-url=…"
