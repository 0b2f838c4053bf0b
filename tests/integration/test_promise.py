"""A build gives what plain nvcc gives."""

import shlex
import shutil
import subprocess

import pytest

from kernelkiln.compilers.gcc.flags import parse_host
from kernelkiln.compilers.nvcc import flags
from kernelkiln.sharing.fusing.prologue import split_source
from support import differential, hazards
from support.foreign import returned
from support.projects import manifest

MANIFEST = "kernels/k/kernel.toml"
ONE_LAUNCHER = 'headers = ["k.cuh"]\ncall = "f"\n'


@pytest.fixture
def tree(empty):
    return empty.create(families=False)


def launcher_result(project):
    return returned(project.library(), "tiny_k")[0]


def rebuilt_results(project):
    """After a build, and after one in a fresh folder, which the cache serves."""
    project.scons()
    first = launcher_result(project)
    shutil.rmtree(project.root / "build")
    project.scons()
    return first, launcher_result(project)


def plain(project, toolkit, *words):
    folders = (f"-L{folder}" for folder in toolkit.library_dirs)
    project.run(toolkit.nvcc, "-arch=sm_80", "-shared", "-Xcompiler", "-fPIC", *folders, *words, "-o", "plain.so")
    return project.root / "plain.so"


@pytest.mark.parametrize(
    ("entry_point", "seed", "steps"),
    [
        pytest.param("scons", 1, 3, marks=pytest.mark.slow),
        ("ninja", 2, 3),
        pytest.param("make", 15, 3, marks=pytest.mark.slow),
        pytest.param("neighbours", 1, 4, marks=pytest.mark.slow),
    ],
)
def test_a_random_history_always_agrees_with_plain_nvcc(installed, needs, entry_point, seed, steps):
    needs("ninja", "make")
    assert differential.walk(entry_point, seed, steps, installed)["compiled a fused unit"]


@pytest.mark.parametrize(
    ("declarations", "expressions", "fuses"),
    [
        (["define", "pushed macro", "spliced undef"], ["macro", "counter"], True),
        ([], ["counter"], True),
        ([], ["static constant", "address by reference", "virtual call"], True),
        (["pragma in a macro"], ["layout"], False),
        (["overload"], ["overloaded"], False),
        (["class specialisation"], ["traits"], False),
    ],
    ids=["macros", "counter", "state", "pragma", "overload", "specialisation"],
)
def test_a_neighbour_changes_nothing(tree, toolkit, declarations, expressions, fuses):
    expression = " + ".join(["where() + sizeof(__FILE__) * __LINE__", *map(hazards.EXPRESSIONS.get, expressions)])
    files = {
        MANIFEST: 'sources = ["src/*.cu"]\nfuse = true\n',
        "src/common.h": hazards.HEADER,
        "src/config.h": "",
        **hazards.LIBRARY,
        "src/s1.cu": hazards.source(1, "\n".join(map(hazards.DECLARATIONS.get, declarations)), expression),
        "src/s2.cu": hazards.source(2, "", expression),
    }
    output = tree.write(files).scons("fuse=2")
    assert returned(tree.library(""), "f1", "f2") == returned(
        plain(tree, toolkit, "src/s1.cu", "src/s2.cu"), "f1", "f2"
    )
    assert ("compiled 2 instances in 1 unit" in output, "is not fused" in output) == (True, not fuses)


def test_a_header_that_asks_which_file_is_compiled_parts_the_unit(tree):
    files = {
        f"src/{name}.cu": f'#include "c.h"\nextern "C" int {name}() {{ return size(); }}\n' for name in ("a", "bcd")
    }
    files["src/c.h"] = "static int size() { return sizeof(__BASE_FILE__); }\n"
    output = tree.write(files | {MANIFEST: 'sources = ["src/*.cu"]\nfuse = true\n'}).scons("fuse=2")
    assert ("the headers read differently" in output, returned(tree.library(""), "a", "bcd")) == (True, [9, 11])


def test_a_friend_that_one_member_defines_stays_undefined_for_its_neighbour(tree, toolkit):
    header = """
        template <int> struct Flag { friend constexpr int is_set(Flag); };
        template <int N> struct Setter { friend constexpr int is_set(Flag<N>) { return 1; } };
        template <int N, int = is_set(Flag<N>{})> constexpr int read_flag(int) { return 1; }
        template <int N> constexpr int read_flag(long) { return 0; }
    """
    files = {MANIFEST: 'sources = ["src/*.cu"]\nfuse = true\n', "src/c.h": header}
    files["src/a.cu"] = '#include "c.h"\nextern "C" int fa() { return sizeof(Setter<1>); }\n'
    files["src/b.cu"] = '#include "c.h"\nextern "C" int fb() { return read_flag<1>(0); }\n'
    tree.write(files).scons("fuse=2")
    assert returned(tree.library(""), "fb") == returned(plain(tree, toolkit, "src/a.cu", "src/b.cu"), "fb") == [0]


def test_launchers_fuse_and_keep_their_own_state(project):
    stateful = "static int first;\ntemplate <int N> int fill(int*) { if (!first) first = N; return first; }\n"
    project.write({"kernels/fill/kernel.toml": manifest([1, 2]), "kernels/fill/fill.cuh": stateful})
    assert "compiled 2 instances in 1 unit" in project.scons("fuse=2")
    assert project.results() == {"fill_1": 1, "fill_2": 2}


def test_launchers_that_cannot_be_cut_fall_apart_until_the_header_is_mended(project):
    enrols = "inline int sum;\ntemplate <int N> inline int id = sum += N;\n"
    enrols += "template <int N> int fill(int*) { return id<N> ? N : 0; }\n"
    project.write({"kernels/fill/kernel.toml": manifest([1, 2]), "kernels/fill/fill.cuh": enrols})
    assert "'id' may run code when the program starts" in project.scons("fuse=2")
    assert "is not fused" not in project.scons("fuse=2", NVCC_APPEND_FLAGS="-DNEW")
    project.write({"kernels/fill/fill.cuh": "template <int N> int fill(int*) { return N; }\n"})
    assert "compiled fill_1 +1 " in project.scons("fuse=2")


def test_families_and_rules_keep_their_own_templates(tree):
    rule = 'defines.V = 2\naxes.mode = ["a", "b"]\n[[rule]]\nwhen = "mode == \'b\'"\ndefines.V = 4\n'
    body = "template <int N> int run() { static int n = %s; return n; }\n"
    files = {f"kernels/{name}/kernel.toml": 'headers = ["k.cuh"]\ncall = "run<1>"\n' for name in ("k", "other")}
    files[MANIFEST] += rule
    tree.write(files | {"kernels/k/k.cuh": body % "V", "kernels/other/k.cuh": body % "9"}).scons("static")
    assert tree.results() == {"k_a": 2, "k_b": 4, "other": 9}
    tree.run(
        "g++",
        "-shared",
        "-Wl,--whole-archive",
        "build/lib/libtiny_sm_80.a",
        "-Wl,--no-whole-archive",
        "build/lib/libcudart_static.a",
        "-o",
        "s.so",
    )
    assert returned(tree.root / "s.so", "tiny_k_a", "tiny_k_b", "tiny_other") == [2, 4, 9]


@pytest.mark.parametrize(
    ("header", "new"),
    [
        ('#include "config.h"', "kernels/k/config.h"),
        ("#include <deep/config.h>", "near/deep/config.h"),
        ('#define NAME "config.h"\n#include NAME', "near/config.h"),
        ('#define HAS(x) __has_include(x)\n#if HAS("new.h")\n#define V 2\n#else\n#define V 1\n#endif', "far/new.h"),
    ],
    ids=["beside", "earlier-folder", "computed", "probed"],
)
def test_a_header_that_appears_counts_here_and_in_the_cache(tree, header, new):
    files = {MANIFEST: ONE_LAUNCHER + 'include = ["../../near", "../../far"]\n', "far/deep/config.h": "#define V 1"}
    tree.write(files | {"far/config.h": "#define V 1", "kernels/k/k.cuh": header + "\ninline int f() { return V; }"})
    tree.scons()
    assert rebuilt_results(tree.write({new: "#define V 2"})) == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("macro", "use"), [('HAS __has_include("new.h")', "HAS"), ("HAS(x) __has_include(x)", 'HAS("new.h")')]
)
def test_a_macro_asks_for_a_header_beside_the_file_that_uses_it(tree, macro, use):
    code = f'#include <has.h>\nextern "C" int f@() {{\n#if {use}\nreturn 2;\n#endif\nreturn 1; }}\n'
    files = {f"src/{name}.cu": code.replace("@", name) for name in "ab"} | {"far/has.h": f"#define {macro}\n"}
    tree.write(files | {MANIFEST: 'sources = ["src/*.cu"]\nfuse = true\ninclude = ["far"]\n'}).scons("fuse=2")
    assert "compiled 2 instances in 1 unit" in tree.write({"src/new.h": ""}).scons("fuse=2")
    assert returned(tree.library(""), "fa", "fb") == [2, 2]


def test_a_file_that_the_assembler_embeds_counts(tree):
    embed = '#define EMBED(file) asm(".data\\nblob: .incbin \\"" file "\\"\\n.text");\n'
    embed += 'extern "C" __attribute__((visibility("hidden"))) char blob;\n'
    code = '#include "embed.h"\nEMBED("data/blob")\nextern "C" int tiny_k() { return blob; }\n'
    tree.write({MANIFEST: 'sources = ["a.cu"]\n', "kernels/k/a.cu": code, "kernels/k/embed.h": embed})
    for text in "AB":
        tree.write({"data/blob": text}).scons()
        assert returned(tree.library(""), "tiny_k") == [ord(text)]


def test_a_file_that_a_flag_names_counts(tree):
    named = 'flags = ["--options-file", "a.rsp", "-Xcompiler", "@b.rsp"]\n'
    files = {MANIFEST: ONE_LAUNCHER + named, "kernels/k/k.cuh": "inline int f() { return A + B; }"}
    tree.write(files | {"a.rsp": "-DA=1", "b.rsp": "-DB=10"}).scons()
    assert rebuilt_results(tree.write({"a.rsp": "-DA=2"})) == (12, 12)
    assert rebuilt_results(tree.write({"b.rsp": "-DB=20"})) == (22, 22)


def test_an_absolute_path_into_one_checkout_is_not_taken_for_anothers(tree, tmp_path):
    files = {MANIFEST: f'{ONE_LAUNCHER}include = ["{tree.root}/common"]\n', "common/v.h": "#define V 1"}
    tree.write(files | {"kernels/k/k.cuh": "#include <v.h>\ninline int f() { return V; }"}).scons()
    copy = tree.copy_to(tmp_path / "copy")
    tree.write({"common/v.h": "#define V 2"})
    copy.scons()
    assert launcher_result(copy) == 2


@pytest.mark.parametrize("switch", ["ln -sfn v2 dep", "mv v1 v0; mv v2 v1"])
def test_a_folder_that_is_switched_during_a_compile_poisons_nothing(tree, tmp_path, switch):
    compiler = tmp_path / "g++"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *cudafe1.cpp*) test -e done || {{ {switch}; }}; touch done;; esac\nexec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    files = {MANIFEST: ONE_LAUNCHER + 'flags = ["-isystem", "dep"]\n', "v1/v.h": "#define V 1", "v2/v.h": "#define V 2"}
    tree.write(files | {"kernels/k/k.cuh": "#include <v.h>\ninline int f() { return V; }"})
    (tree.root / "dep").symlink_to("v1")
    tree.environ["KERNELKILN_CXX"] = str(compiler)
    tree.scons()
    assert (launcher_result(tree), *rebuilt_results(tree)) == (1, 2, 2)


def test_native_and_the_clock_are_not_taken_from_the_cache(fake):
    fake.write({"kernels/fill/kernel.toml": manifest([1], 'flags = ["-Xcompiler=-march=native"]')}).scons()
    (receipt,) = fake.root.glob("build/obj/sm_80/*.json")
    assert "the processor that `native` means" in receipt.read_text()
    fake.write({"kernels/fill/fill.cuh": "static const char* built = __TIME__;"}).scons()
    assert fake.scons("build=other").compiled == 1


def test_a_link_follows_what_the_linker_read_and_looked_for(tree):
    def archive(folder, value):
        tree.write({f"{folder}/h.c": f"int helper(void) {{ return {value}; }}"})
        tree.run("gcc", "-fPIC", "-c", f"{folder}/h.c", "-o", "h.o")
        tree.run("ar", "rcs", f"{folder}/libhelper.a", "h.o")
        tree.scons()
        return returned(tree.library(""), "f")

    code = "int helper(void); int f(void) { return helper(); }"
    tree.write({MANIFEST: 'sources = ["a.c"]\nlink = ["-Lnear", "-Lfar", "helper"]\n', "kernels/k/a.c": code})
    assert [archive("far", 1), archive("far", 2), archive("near", 3)] == [[1], [2], [3]]


def test_the_device_link_gets_the_libraries_of_link(tree, toolkit):
    code = '__device__ int g(); __global__ void k(int* x) { *x = g(); } extern "C" int f() { return 5; }'
    files = {MANIFEST: 'sources = ["a.cu"]\nrdc = true\nlink = ["../../libdev.a"]\n', "kernels/k/a.cu": code}
    tree.write(files | {"g.cu": "__device__ int g() { return 2; }"})
    tree.run(toolkit.nvcc, "-arch=sm_80", "-rdc=true", "-Xcompiler", "-fPIC", "-lib", "g.cu", "-o", "libdev.a")
    tree.scons()
    assert returned(tree.library(""), "f") == [5]


@pytest.mark.parametrize(
    "text",
    [
        "--define-macro A=1,B -UA --default-stream per-thread -isystem s --include-path=i,j -O2 -Xcompiler -O1,-DZ -g",
        "-forward-unknown-to-host-compiler -g3 -Wall -ftemplate-depth=9 -Wmissing-launch-bounds -std=c++20 -w",
        "--pre-include f.h -Werror all-warnings -noeh -pg '--compiler-options=-DQ=1 -Wextra' --use_fast_math",
    ],
)
def test_the_host_compiler_gets_what_nvcc_would_give_it(empty, toolkit, text):
    def listed(words):
        lines = empty.run(toolkit.nvcc, *words, "--dryrun", "-c", "a.cpp").splitlines()
        return parse_host(shlex.split(next(line for line in lines if " -c " in line))[2:])

    always = {flag[:2] for flag in listed([])}
    theirs = [flag[:2] for flag in listed(shlex.split(text)) if flag[:2] not in always]
    assert sorted(theirs, key=str) == sorted(
        (flag[:2] for flag in parse_host(flags.passed_to_host(flags.parse(shlex.split(text))))), key=str
    )
    assert [f for f in theirs if f[0] in ("-D", "-U", "-I", "-O1", "-O2")] == [
        flag[:2]
        for flag in parse_host(flags.passed_to_host(flags.parse(shlex.split(text))))
        if flag.name in ("-D", "-U", "-I", "-O1", "-O2")
    ]


def test_a_flag_changes_the_language_or_is_refused_by_name(tree):
    code = '#if defined __CUDACC__ && !defined GONE\nextern "C" int f() { return 1; }\n#endif\n'
    own = 'sources = ["a.cpp"]\nflags = ["-x", "cu"]\ndefines.GONE = 1\n[[rule]]\nflags = ["-UGONE"]\n'
    tree.write({MANIFEST: own, "kernels/k/a.cpp": code}).scons()
    assert returned(tree.library(""), "f") == [1]
    for flag, says in (("-Wall", "nvcc has no -Wall"), ("-ptx", "remove '-ptx'"), ("b.cu", "'b.cu' is no flag")):
        assert says in tree.write({MANIFEST: f'sources = ["a.cpp"]\nflags = ["{flag}"]\n'}).scons(fails=True)


def test_init_keeps_the_order_of_flags(empty):
    code = '#include <v.h>\n#ifndef NDEBUG\nextern "C" int f() { return V; }\n#endif\n'
    command = "g++ -DNDEBUG -UNDEBUG -isystem s -Ii -c a.cpp"
    entry = f'[{{"directory": "{empty.root}", "file": "a.cpp", "command": "{command}"}}]'
    empty.write({"s/v.h": "#define V 1", "i/v.h": "#define V 2", "a.cpp": code, "db.json": entry}).kiln(
        "init", "db.json"
    )
    empty.scons("arch=sm_80")
    assert returned(empty.root / "build/lib/libroot.so", "f") == [2]


def test_a_module_that_would_lack_a_family_is_left_out(project):
    files = {"kernels/bind/kernel.toml": 'sources = ["b.c"]\nmodule = "tiny._hopper"\n', "kernels/bind/b.c": "int b;"}
    files["kernels/hopper/kernel.toml"] = 'sources = ["h.cu"]\nmodule = "tiny._hopper"\narch = ["sm_90a"]\n'
    output = project.write(files | {"kernels/hopper/h.cu": ""}).scons()
    assert "left out tiny._hopper: its family hopper is skipped" in output
    assert not list(project.root.glob("build/python/tiny/_hopper*"))


def test_a_path_stays_text_behind_a_launcher(project, tmp_path):
    moved = project.write({"kernels/fill/kernel.toml": manifest([7])}).copy_to(tmp_path / "kernels $1 `x`")
    moved.scons("launcher=env")
    assert moved.results() == {"fill_7": 7}


def test_verify_names_the_member_whose_host_code_differs(tree, unchecked):
    header = "static int n;\ntemplate <class T> int pick(T) { return 1; }\n"
    files = {MANIFEST: 'sources = ["src/*.cu"]\nfuse = true\n', "src/c.h": header}
    files["src/a.cu"] = '#include "c.h"\nstatic int pick(int) { return 2; }\nint a() { return ++n + pick(0); }\n'
    files["src/b.cu"] = '#include "c.h"\nint b() { return ++n + pick(0); }\n'
    output = unchecked(tree.write(files)).kiln("verify", fails=True)
    assert "k_b (src/b.cu): _Z1bv has different host code" in output
    assert "k_a (src/a.cu)" not in output


@pytest.mark.parametrize("defined", ["", "-DOUTER", "-DOUTER -DINNER"])
def test_a_file_inside_conditions_splits_into_parts_that_mean_the_same(tmp_path, defined):
    (tmp_path / "h.h").write_text("#undef INNER\nheader\n")
    text = '#ifdef OUTER\n#ifdef INNER\n#include "h.h"\n'
    text += "both __LINE__\n#else\nouter __LINE__\n#endif\n#endif\nend __LINE__\n"
    split = split_source(text, "a.cu")

    def preprocessed(source):
        command = ["g++", "-E", "-P", "-xc++", "-", *defined.split()]
        return subprocess.run(command, input=source, cwd=tmp_path, capture_output=True, text=True).stdout.split()

    assert "both" not in split.prologue
    assert preprocessed(split.prologue + split.body) == preprocessed(text) != []
