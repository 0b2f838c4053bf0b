"""A neighbour changes nothing: each pair of files gives plain nvcc's objects, for the reason that it should."""

import shutil
import subprocess

import pytest

from kernelkiln.sharing.cut.arithmetic import has_arithmetic, is_loose
from kernelkiln.sharing.fusing.check import judge, read_members
from kernelkiln.sharing.fusing.shared_text import SharedText
from kernelkiln.toolkits.linkage import Linkage, linkage_differences
from support import neighbours
from support.neighbours import FUSES, PADDING, PAIRS, Code

QUICK = ("empty static registrar", "dead code beside a launch")
REFUSED_BY_THEIR_TEXT = (
    *("bounds by redeclaration", "default argument", "empty namespace", "opaque handle", "assembler label"),
    *("visibility of an instantiation", "counting friend template", "hash of a type's name"),
    *("instantiation in the header", "used inline function"),
)
ABOUT_KERNELS = [name for name, pair in PAIRS.items() if pair.says_if_large or name == "extern template"]


def marked(name, is_quick):
    return pytest.param(name, marks=() if is_quick else pytest.mark.slow)


def written(project, pair, padding=""):
    sources = {"fa.cu": neighbours.source("fa", [pair.first]), "fb.cu": neighbours.source("fb", [pair.second])}
    return project.write(sources | {"common.h": f"#pragma once\n{padding}{pair.header}\n"})


def built(project, cuda, pair, padding="", flags=""):
    return neighbours.build_and_compare(written(project, pair, padding), cuda, ("fa", "fb"), flags or pair.flags)


@pytest.fixture(autouse=True)
def ninja(needs):
    needs("ninja")


@pytest.mark.parametrize("name", REFUSED_BY_THEIR_TEXT)
def test_the_check_refuses_a_pair_as_nvcc_preprocesses_it(empty, installed, name):
    pair, boundary = PAIRS[name], "#pragma member\n"
    bodies = [neighbours.source(name, [code]) for name, code in (("fa", pair.first), ("fb", pair.second))]
    written(empty, pair).write({"both.cu": boundary.join(['#include "common.h"\n', *bodies])})
    shared, *own = empty.run(installed / "bin/nvcc", "-arch=sm_80", "-E", "both.cu").split(boundary)
    assert pair.says in judge([read_members(["fa.cu", "fb.cu"], SharedText(shared), own)]).reason


@pytest.mark.parametrize("name", [marked(name, name in QUICK) for name in PAIRS if name not in REFUSED_BY_THEIR_TEXT])
def test_a_pair_gives_plain_nvccs_objects(empty, installed, name):
    assert PAIRS[name].says in built(empty, installed, PAIRS[name], flags=PAIRS[name].flags or "-O2")


@pytest.mark.parametrize("name", [marked(name, name == "the header's launcher") for name in ABOUT_KERNELS])
def test_with_large_headers_kernels_are_traced_or_the_unit_is_parted(empty, installed, name):
    assert (PAIRS[name].says_if_large or FUSES) in built(empty, installed, PAIRS[name], PADDING, "-O2")


@pytest.mark.slow
def test_without_optimising_every_file_has_the_headers_static_functions(empty, installed):
    assert FUSES in built(empty, installed, PAIRS["statics that pull a symbol in"], flags="-O0")


@pytest.mark.slow
def test_a_host_that_contracts_still_fuses_what_has_no_arithmetic_or_is_told_not_to(empty, installed):
    pair = PAIRS["contraction on the host"]
    assert FUSES in built(empty, installed, pair, flags=f"{pair.flags} -Xcompiler=-ffp-contract=off")
    assert FUSES in built(empty, installed, PAIRS["extern template"], flags=pair.flags)


@pytest.mark.parametrize(
    ("compiler", "flags", "loose"),
    [
        ("x86_64-linux-gnu-g++", "-O2", False),
        ("x86_64-linux-gnu-g++", "-O2 -march=x86-64-v3", True),
        ("x86_64-linux-gnu-g++", "-O2 -march=x86-64-v3 -ffp-contract=off", False),
        ("x86_64-linux-gnu-g++", "-O2 -ffast-math", True),
        ("aarch64-linux-gnu-g++", "-O2", True),
        ("aarch64-linux-gnu-g++", "-O2 -ffp-contract=off", False),
    ],
)
def test_a_host_that_contracts_shows_it_in_its_assembly(needs, compiler, flags, loose):
    needs(compiler)

    def assembly(kind, expression, *more):
        code = f"{kind} f({kind} a, {kind} b, {kind} c) {{ return {expression}; }}"
        return subprocess.check_output(
            [compiler, *flags.split(), *more, "-xc++", "-S", "-o-", "-"], input=code, text=True
        )

    assert is_loose(flags.split(), assembly("double", "a * b + c"), [""]) == loose
    assert all(has_arithmetic(assembly("float", f"a {sign} b", "-O0")) for sign in "+-*/")
    assert not has_arithmetic(assembly("float", "a < b ? c : a", "-O0") + assembly("int", "a * b + c / a", "-O0"))


@pytest.mark.slow
def test_clang_as_the_host_compiler_fuses_files_that_catch(empty, installed, needs):
    needs("clang++")
    catching = "int catch_%s() { try { enrol(1); } catch (%s) { return 1; } return 2; }"
    codes = (Code(catching % (kind, kind), f"catch_{kind}()") for kind in ("int", "long"))
    pair = neighbours.Pair(FUSES, "void enrol(int);", *codes, "-O2 -ccbin=clang++ -allow-unsupported-compiler")
    assert FUSES in built(empty, installed, pair)
    assert "_ZTIl" not in empty.run("nm", "ours/fa.o")


@pytest.mark.slow
def test_members_that_nothing_speaks_against_are_not_compiled_again(empty, installed):
    pair = PAIRS["contraction on the device"]
    written(empty, pair).write({f"f{n}.cu": neighbours.source(f"f{n}", [Code()]) for n in "cy"})
    said = neighbours.build_and_compare(empty, installed, ("fa", "fb", "fc", "fy"), "-O2")
    assert pair.says in said and "rebuilt 2 files from cached steps" in said


def test_files_with_relocatable_device_code_fork(empty, installed):
    header = "#pragma once\nextern __device__ int total;\nstatic __device__ int own;\n"
    codes = {"fa": "__device__ int total;", "fb": "__global__ void add() { total += ++own; }"}
    empty.write({f"{n}.cu": neighbours.source(n, [Code(code)]) for n, code in codes.items()} | {"common.h": header})
    assert "2 forked" in neighbours.build_and_compare(empty, installed, list(codes), "-rdc=true")
    empty.run(installed / "bin/nvcc", "-arch=sm_80", "-shared", "ours/fa.o", "ours/fb.o", "-o", "linked.so")


def with_assembler(project, *flags):
    project.write({"bin/as": f'#!/bin/sh\nexec {shutil.which("as")} {" ".join(flags)} "$@"\n'})
    (project.root / "bin/as").chmod(0o755)
    project.environ["PATH"] = f"{project.root}/bin:{project.environ['PATH']}"
    return project


@pytest.mark.slow
def test_sframe_is_cut_too(empty, installed):
    if "--gsframe" not in empty.run("as", "--help"):
        pytest.skip("the assembler cannot write .sframe")
    assert FUSES in built(with_assembler(empty, "--gsframe"), installed, PAIRS["weak default"], flags="-O2")

    def rows_of_fb(folder):
        listing = empty.run("readelf", "--sframe", f"{folder}/all.so").split("func idx")
        address = empty.run("nm", f"{folder}/all.so").partition(" T fb\n")[0][-16:].lstrip("0")
        (own,) = (each for each in listing if f"pc = 0x{address}," in each)
        return [line.split()[1:] for line in own.splitlines()[1:]]

    assert rows_of_fb("ours") == rows_of_fb("plain") != []


@pytest.mark.slow
def test_a_toolchain_whose_objects_cannot_be_cut_is_found_with_a_tiny_file(empty, installed):
    with_assembler(empty.write({"more.s": '.section build_notes,"a"\n.byte 1\n.text\n'}), f"{empty.root}/more.s")
    said = built(empty, installed, PAIRS["weak default"])
    assert "no object of this toolchain can be cut: the section build_notes" in said


@pytest.mark.parametrize(
    ("names", "found"),
    [
        (
            ["contraction on the device", "alignment by type", "empty static registrar", "trace points"],
            [
                "_Z10fixed_ratePf on sm_80 differs in floating-point arithmetic: -1 FADD, +1 FFMA",
                "shared memory: 16 bytes aligned to 16, not 128 bytes aligned to 128",
                "fb.cu: it has 1 calls of _Z5enroli at start-up, not 0",
                "fb.cu: the section trace_points is missing",
            ],
        ),
        pytest.param(
            ["bounds by redeclaration", "weak reference", "instantiation in the header", "hidden inline functions"],
            [
                "launch bounds: [(128, 1, 1)], not none",
                "fb.cu: the symbol profiler_mark is a strong reference, not a weak reference",
                "fb.cu: the symbol _Z6forcedILi1EEiv, a weak definition, is missing",
                "_ZN5CrateIiE4nextEv is a weak definition, not a hidden weak definition",
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["code", "symbols"],
)
def test_verify_sees_what_the_checks_would_have_refused(empty, installed, unchecked, names, found):
    pairs = [PAIRS[name] for name in names]
    files = {"common.h": "\n".join(pair.header for pair in pairs) + "\n"}
    files["fa.cu"] = neighbours.source("fa", [pair.first for pair in pairs])
    files["fb.cu"] = neighbours.source("fb", [pair.second for pair in pairs])
    nvcc = f"{installed}/bin/nvcc -arch=sm_80 -O2 {' '.join(pair.flags for pair in pairs)}"
    files["build.ninja"] = f"rule cu\n  command = {nvcc} -c $in -o $out\nbuild fa.o: cu fa.cu\nbuild fb.o: cu fb.cu\n"
    said = unchecked(empty.write(files)).kiln("run", "fuse=2", "jobs=1", "verify=all", "--", "ninja", fails=True)
    assert [text for text in found if text not in said] == [], said


@pytest.mark.parametrize("caller", ["draw", "draw_frame"])
def test_verify_allows_an_inline_function_that_only_one_object_has_inlined(empty, caller):
    empty.write({"a.cpp": f"inline int twice(int x) {{ return 2 * x; }}\nint {caller}(int x) {{ return twice(x); }}\n"})
    for level in "02":
        empty.run("g++", f"-O{level}", "-ffunction-sections", "-c", "a.cpp", "-o", f"{level}.o")
    assert "twice" in empty.run("nm", "0.o")
    assert list(linkage_differences(Linkage(empty.root / "0.o"), Linkage(empty.root / "2.o"))) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("dead code beside a launch", "on sm_80 is missing"),
        ("depth of instantiation", "plain nvcc does not compile it"),
    ],
)
def test_verify_finds_what_large_headers_hide(empty, installed, name, found):
    graph = f"rule cu\n  command = {installed}/bin/nvcc -arch=sm_80 -O2 -c $in -o $out\n"
    written(empty, PAIRS[name], PADDING).write({"build.ninja": f"{graph}build a.o: cu fa.cu\nbuild b.o: cu fb.cu\n"})
    assert found in empty.kiln("run", "fuse=2", "jobs=1", "verify=all", "--", "ninja", fails=True)
