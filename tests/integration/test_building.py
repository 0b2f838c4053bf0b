import os
import pty
import shutil
import subprocess
import sys

import pytest

from kernelkiln.compilers.gcc.elf import dynamic_symbols
from support.projects import DEMO, HEADER, REPOSITORY, blocks, manifest

ALL = {f"fill_{n}": n for n in (1, 2, 3, 4)}


def test_each_architecture_gets_its_own_library(project, cuobjdump):
    output = project.run("scons", "arch=9.0a;8.0+PTX", "-j", "auto")
    assert "targets sm_80+PTX sm_90a (from the command line)" in output
    assert project.results("sm_80") == project.results("sm_90a") == ALL
    assert {(image.arch, image.is_ptx) for image in cuobjdump.images(project.library())} == {
        ("sm_80", False),
        ("sm_80", True),
    }
    assert {image.arch for image in cuobjdump.images(project.library("sm_90a"))} == {"sm_90a"}
    again = project.scons("arch=8.0+PTX 9.0a")
    assert "nothing to compile" in again
    assert "linked" not in again


def test_fused_unfused_and_plain_nvcc_give_the_same_sass(project, cuobjdump):
    assert "4 instances in 1 unit" in project.scons("fuse=4")
    assert "4 instances in 4 units" in project.scons("fuse=off", "build=apart", "cache=off", "launcher=env")
    assert len(list(project.root.glob("apart/obj/sm_80/*.o"))) == 4
    fused = cuobjdump.sass(project.library())
    assert len(fused) == 4
    assert fused == cuobjdump.sass(project.library(build="apart"))


def test_a_header_that_only_the_host_pass_reads_counts(project):
    host_only = '#ifndef __CUDA_ARCH__\n#include "host.h"\n#endif\n#define TWICE(n) fill<2 * n>\n'
    project.write({"kernels/fill/fill.cuh": HEADER + host_only, "kernels/fill/host.h": ""})
    project.edit("kernels/fill/kernel.toml", "fill<{{ n }}>", "TWICE({{ n }})")
    project.scons("fuse=4")
    assert project.results() == {name: 2 * n for name, n in ALL.items()}
    assert "4 to compile" in project.write({"kernels/fill/host.h": "// edited"}).scons("-n")


def test_fuse_off_takes_no_object_that_was_cut_from_a_unit(fake):
    fake.scons("fuse=4")
    assert (fake.scons("fuse=2").compiled, fake.scons("fuse=off").compiled, fake.scons("fuse=4").compiled) == (4, 4, 0)


def test_a_stable_unit_is_taken_whole_or_not_at_all(fake):
    fake.scons("fuse=stable", "cache=off")
    (fake.root / "build/obj/sm_80/fill_2.o").unlink()
    assert fake.scons("fuse=stable", "cache=off").compiled == 4


def test_a_header_edited_between_two_units_reaches_the_second(project, tmp_path):
    compiler = tmp_path / "g++"
    edit = "sed -i 's/return N;/return -N;/' kernels/fill/fill.cuh"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *.cudafe1.cpp*) {edit};; esac\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    project.write({"kernels/fill/kernel.toml": manifest([1, 2])}).scons("fuse=off", "-j1", f"cxx={compiler}")
    assert project.results() == {"fill_1": 1, "fill_2": -2}


def test_huge_pages_reach_the_compilers_and_leave_the_object_as_it_is(project, tmp_path):
    compiler, seen = tmp_path / "g++", tmp_path / "seen"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *cudafe1*) cat /proc/$$/maps > {seen};; esac\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    project.write(
        {
            "kernels/fill/kernel.toml": manifest([1], 'memory = "600M"\ninclude = ["kernels/fill"]'),
            "kernels/fill/torch/all.h": "",
        }
    )
    # With PyTorch's header, a compile is predicted to be long enough for them.
    project.edit("kernels/fill/fill.cuh", "#pragma once", "#pragma once\n#include <torch/all.h>")
    for switch in (1, 0):
        project.scons(f"huge_pages={switch}", f"build=build{switch}", "cache=off", f"cxx={compiler}")
        assert ("huge_pages.so" in seen.read_text()) == switch
        assert "prompt_stub.so" in seen.read_text()
    assert project.library(build="build0").read_bytes() == project.library(build="build1").read_bytes()


def test_an_instance_or_a_family_is_a_target(project):
    assert project.scons("arch=8.0 9.0a", "fill_2@sm_90a").compiled == 1
    assert project.results("sm_90a") == {"fill_2": 2}
    assert project.scons("arch=8.0 9.0a", "fill_2").compiled == 1
    assert project.scons("arch=8.0 9.0a", "fill").compiled == 6
    assert "did you mean 'fill_2'" in project.scons("fil_2", fails=True)


def test_the_usual_scons_options(project):
    assert "memory " in project.scons("-h")
    assert "compile fill_1" in project.scons("-n")
    assert not (project.root / "build").exists()
    assert "nvcc" in project.scons("verbose=1")
    project.write({"build/mine.txt": ""}).scons("-c")
    assert [path.name for path in (project.root / "build").rglob("*") if path.is_file()] == ["mine.txt"]


def test_other_builders_use_the_result(project):
    sconstruct = """
        import kernelkiln
        env = Environment(tools=["default", kernelkiln.generate])
        libraries = env.KernelLibrary(own_variables=["mine"], fuse=2)
        Default(env.Program("use.c", LIBS=libraries[1:]), env.Install("stage", libraries))
    """
    use = '#include <tiny_instances.h>\n#include <stdio.h>\nint main() { printf("got %d", tiny_fill_3(0)); }\n'
    assert "in 2 units" in project.write({"SConstruct": sconstruct, "use.c": use}).scons("mine=1")
    assert project.run("./use") == "got 3"
    assert sorted(path.name for path in (project.root / "stage").iterdir()) == ["libtiny.so", "libtiny_sm_80.so"]


def test_spaces_long_names_and_odd_text(project, tmp_path):
    text = "a, \"b\" $(touch x) `touch x` $HOME \\ 'c' é"
    literal = '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
    moved = project.copy_to(tmp_path / "a folder é")
    shutil.rmtree(moved.root / "kernels/fill")
    files = {
        "kernels/k/kernel.toml": f"""
            headers = ['my k.cuh']
            call = 'f'
            defines = {{ TEXT = '''{literal}''' }}
            axes.a = ['{"x" * 300}']
        """,
        "kernels/k/my k.cuh": f'constexpr bool same(const char* a, const char* b) {{ return *a == *b && (!*a || same(a + 1, b + 1)); }}\ninline int f() {{ return same(TEXT, R"~({text})~"); }}\n',  # noqa: E501
    }
    for words in (["build=out put"], ["build=out put 2", "cache=off", "launcher=env"]):
        moved.write(files).scons(*words)
        assert moved.results(build=words[0][6:]) == {"k_" + "x" * 300: 1}
    assert moved.scons("build=out put").compiled == 0
    assert not list(tmp_path.rglob("x"))


def test_a_warning_is_shown_once_with_a_count(project):
    output = project.write({"kernels/fill/fill.cuh": HEADER + "inline void f() { int unused; }\n"}).scons("fuse=off")
    assert output.count('"unused" was declared but never referenced') == 1
    assert "1 distinct warning" in output


def test_the_development_profile_says_what_it_changes(project):
    assert "different, slower SASS" in project.scons("profile=dev")
    assert project.results() == ALL
    assert project.scons().compiled == 4


def test_a_terminal_gets_live_progress(fake):
    ours, theirs = pty.openpty()
    environ = fake.behave(seconds=0.7).environ | {"TERM": "xterm"}
    process = subprocess.Popen(
        [sys.executable, "-m", "SCons", "-j1", "fuse=2"], cwd=fake.root, env=environ, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    seen = b""
    with pytest.raises(OSError), open(ours, "rb", 0) as terminal:
        while True:
            seen += terminal.read(4096)
    assert process.wait() == 0
    assert b"\x1b[2K" in seen
    assert b" in use, about " in seen


def test_auto_means_the_cores_in_any_project(empty):
    empty.write({"SConstruct": "print('jobs', GetOption('num_jobs'))"})
    assert f"jobs {len(os.sched_getaffinity(0))}" in empty.run("scons", "-j", "auto")


def test_plan_compiles_nothing(empty):
    shutil.copytree(DEMO, empty.root, dirs_exist_ok=True)
    plan = empty.json("plan", "arch=9.0a;10.0a;12.0", "memory=8G", "-j", "4")
    assert (plan["targets"], len(plan["instances"])) == (["sm_90a", "sm_100a", "sm_120"], 106)
    assert {"name": "fp4_rn_256", "family": "fp4", "arch": "sm_120a"} in plan["instances"]
    assert {"family": "gemm", "arch": "sm_120", "why": "needs sm_90a"} in plan["skipped"]
    assert sum(len(unit["members"]) for unit in plan["units"]) == 106
    assert max(unit["memory"] for unit in plan["units"]) <= 8 * 2**30
    text = empty.kiln("plan", "memory=8G", "-j", "4", TORCH_CUDA_ARCH_LIST="9.0a")
    assert all(
        words in text for words in ("(from TORCH_CUDA_ARCH_LIST)", "least memory that will do", "it would take about")
    )
    assert not (empty.root / "build").exists()


def test_the_gpus_present_are_the_default(project, fake_gpus):
    project.edit("pyproject.toml", 'arch = ["sm_80"]', "")
    assert project.json("plan", **fake_gpus("90,86"))["targets"] == ["sm_86", "sm_90a"]
    assert "add one, such as arch=sm_90a" in project.scons(fails=True, **fake_gpus(""))


def test_ten_thousand_objects_fit_on_a_link_line(project, monkeypatch):
    from benchmarks.workloads import Workload
    from kernelkiln.library.contents import libraries
    from kernelkiln.library.layout import Layout
    from kernelkiln.library.link import Linker

    project.write({"kernels/fill/kernel.toml": manifest([1])}).scons()
    planning, plan = Workload(project.root).plan()
    context = planning.context
    library, (ready,) = libraries(Layout(project.root / "build", "tiny"), context.expansion.instances)[1], plan.ready
    blank = type(ready.stored)(ready.stored.receipt, ready.stored.path.with_name("b" * 240 + ".json"))
    project.run("gcc", "-x", "c", "-c", os.devnull, "-o", blank.object)
    library.path.unlink()
    Linker(context).link(library, [ready, *[ready._replace(stored=blank)] * 10_000])
    assert project.results() == {"fill_1": 1}


@pytest.mark.slow
def test_a_fetched_toolkit_builds(project, tmp_path):
    tools = f"tools={tmp_path}"
    assert "offline=1 forbids fetching" in project.scons(tools, "cuda=13.99", "offline=1", fails=True)
    fetch = "from kernelkiln.toolkits import locate; locate.USUAL_PLACES = locate.VARIABLES = ()\n"
    project.write({"SConstruct": fetch + (project.root / "SConstruct").read_text()})
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("g++", "gcc", "as", "ld", "sh"):
        (programs / name).symlink_to(shutil.which(name))
    output = project.scons(tools, PATH=str(programs))
    assert "fetched CUDA 13.0" in output or "(from the Python environment)" in output
    assert project.results() == ALL


@pytest.mark.slow
def test_the_main_job(empty, cuobjdump):
    for name in ("kernels", "site_scons"):
        shutil.copytree(REPOSITORY / name, empty.root / name)
    for name in ("SConstruct", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, empty.root)
    planned = empty.json("plan", "arch=sm_100a")["instances"]
    command = blocks("README.md", "sh")[-1].splitlines()[0]
    assert empty.run("bash", "-c", command).compiled == len(planned) == 54
    library = empty.root / "build/lib/libkiln_kernels_sm_100a.so"
    assert dynamic_symbols(library).exported == {f"kiln_kernels_{instance['name']}" for instance in planned}
    assert {image.arch for image in cuobjdump.images(library)} == {"sm_100a"}
    instructions = "\n".join(line for bodies in cuobjdump.sass(library).values() for body in bodies for line in body)
    assert "UTCHMMA" in instructions
    assert "E2M1" in instructions
    assert empty.json("audit")["passed"]
    assert empty.scons("arch=sm_100a").compiled == 0

    measured = [job for job in empty.json("report")["jobs"] if job["peak_bytes"] > 2**30]
    predicted = {unit["members"][0]: unit["memory"] for unit in empty.json("plan", "arch=sm_100a")["reused"]}
    assert measured
    assert all(predicted[job["members"][0]] == pytest.approx(job["peak_bytes"], rel=0.15) for job in measured)
