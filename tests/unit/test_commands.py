"""Flags, and other build tools' files."""

import random
import shlex
import struct

import pytest

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.arguments import words_of
from kernelkiln.compilers.nvcc import flags
from kernelkiln.frontends.adopt.compilation import read_command
from kernelkiln.frontends.commands import ninja
from kernelkiln.frontends.commands.command import read_compile
from kernelkiln.frontends.commands.invocation import Invocation, NotServed
from kernelkiln.frontends.commands.lookahead import simple_command
from kernelkiln.frontends.commands.trees import environments, tree_folders


def host_flags(words):
    return flags.passed_to_host(flags.parse(words))


CHARACTERS = "ab ,$`\\\"'=-é"


@pytest.mark.parametrize("seed", range(50))
def test_any_macro_reaches_the_host_compiler_as_it_is(seed):
    chance = random.Random(seed)
    macros = ["A=" + "".join(chance.choices(CHARACTERS, k=8)) for _ in range(3)]
    spelled = [
        [f"-D{text}"] if chance.random() < 0.5 else ["--define-macro", text] for text in map(flags.escaped, macros)
    ]
    words = [word for flag in spelled for word in flag]
    assert host_flags(words) == [f"-D{macro.rstrip()}" for macro in macros]
    assert words_of(flags.parse(words)) == words


@pytest.mark.parametrize("seed", range(50))
def test_init_keeps_any_word_of_a_host_command(seed):
    word = "-fodd=" + "".join(random.Random(seed).choices(CHARACTERS.replace("$", "").replace("`", ""), k=8))
    compilation = read_command(["g++", word, "-c", "a.cpp"], "a.cpp", str, print)
    assert host_flags(compilation.flags) == [word]


def test_init_reads_nvccs_forms():
    command = "nvcc -forward-unknown-to-host-compiler -g3 -ftemplate-depth=9 -Wmissing-launch-bounds -x cu -DA,B=2 -UA"
    command += " --include-path=i,j -isystem s -arch=compute_80 -code=sm_80,sm_86 -c a.cpp"
    found = read_command(command.split(), "a.cpp", str, print)
    own = ("-ftemplate-depth=9", "-Wmissing-launch-bounds", "-x", "cu", "-isystem", "s")
    assert found.flags == (*own, "-Xcompiler=-g3", "-UA")
    assert (found.defines, found.include, list(map(str, found.targets))) == (
        (("B", "2"),),
        ("i", "j"),
        ["sm_80", "sm_86"],
    )


def test_paths_and_options_files_have_grammars_of_their_own():
    assert host_flags([f"-I{flags.quoted_path('a,b')},c\\d", "-O0"]) == ["-Ia,b", "-Ic\\d"]
    assert flags.split_response_file(r'-Da="x y" -Db=\\\"z\\\"') == ["-Da=x y", r"-Db=\"z\""]
    with pytest.raises(KilnError, match="stray"):
        flags.split_response_file('-Da="x')


@pytest.mark.parametrize(("more", "kept"), [("", ()), ("-dc", ("-rdc=true",)), ("-MD -t4 -t 4", ("-t4", "-t", "4"))])
def test_pytorch_repeats_flags(more, kept):
    words = f"nvcc -MD -MF a.o.d -c -c a.cu -o a.o --compiler-options '-fPIC' {more}".split()
    assert words_of(read_compile(Invocation("/b", words), {}).flags) == ["--compiler-options", "'-fPIC'", *kept]


def test_a_compile_command_is_taken_apart():
    words = ["nvcc", "-O3", "--generate-dependencies-with-compile", "-MF", "o.d", "-dc", "a.cu", "-o", "x/a.o", "-t4"]
    found = read_compile(Invocation("/b", words), {})
    assert (words_of(found.flags), found.object_path, found.depfile.path) == (
        ["-O3", "-t4", "-rdc=true"],
        "/b/x/a.o",
        "o.d",
    )


@pytest.mark.parametrize(
    "more",
    [
        *("b.cu", "--keep", "-ptx", "-x c++", "-v", "-no-such-option", "-DA=$B", "-t many", "-o a.o -o b.o", "-dc -dw"),
        *("-MF a.d", "-MP", "-MD -MMD", "-forward-unknown-opts -fnew-idea", "-Xptxas=-o,x", "-Xcudafe --xref=x"),
        *(f"-Xcompiler={flag}" for flag in ("-gsplit-dwarf", "-Wa,-al", "-fdiagnostics-format=sarif-file", "-O2>x")),
    ],
)
def test_what_may_do_more_than_make_one_object_is_not_taken_apart(more):
    with pytest.raises(NotServed):
        read_compile(Invocation("/b", ["nvcc", "-c", "a.cu", *more.split()]), {})


@pytest.mark.parametrize(
    ("command", "heavy"),
    [
        ("g++ -c a.cpp", True),
        ("nvcc a.cu -o a", True),
        ("gcc -c a.c", False),
        ("nvcc -E a.cu", False),
        ("g++ -v -c a.cpp", True),
        ("g++ a.cpp -o a", True),
        ("nvcc --verbose -c a.cu", True),
        ("g++ -v", False),
        ("x86_64-linux-gnu-g++-12 -x c++ a.h", True),
        ("clang-format-19 -i a.cpp", False),
    ],
)
def test_only_heavy_compiles_wait_for_the_pool(command, heavy):
    assert Invocation("/b", command.split()).is_heavy == heavy


def test_only_commands_that_need_no_shell_are_compiled_ahead():
    assert simple_command("cd ../x && /c/nvcc '-DA=$b' \"-Ia b\"", "/o/p") == (
        "/o/x",
        ("/c/nvcc", "-DA=$b", "-Ia b"),
        False,
    )
    assert simple_command("/bin/ccache nvcc a", "/o") == ("/o", ("nvcc", "a"), True)
    assert simple_command("cc -c a", "/o") == ("/o", ("cc", "-c", "a"), False)
    for line in ("nvcc $FLAGS", "nvcc `f`", "nvcc a && cp a b", "c++ a", "nvcc *.cu", "nvcc a > log"):
        assert simple_command(line, "/o") is None


@pytest.mark.parametrize("seed", range(30))
def test_any_path_and_scope_in_a_ninja_file(seed):
    chance = random.Random(seed)
    source, output = ("x" + "".join(chance.choices("a :$'é", k=6)) for _ in range(2))
    first, second = (text.replace("$", "$$").replace(" ", "$ ").replace(":", "$:") for text in (source, output))
    files = {
        "build.ninja": "# a comment $\nlevel = 1\ninclude rules\nsubninja sub\nbuild all: phony ./z\ndefault all\n",
        "rules": "rule cc\n  command = nvcc -O$level ${own} $\n      -c $in -o $out\n",
        "sub": f"level = 2\nbuild {second} | also: cc {first} | dep || order |@ check\n  own = -D$level\n",
    }
    graph = ninja.read_graph("build.ninja", files.__getitem__)
    edge = graph.edges[0]
    assert shlex.split(edge.variable("command")) == ["nvcc", "-O2", "-D2", "-c", source, "-o", output]
    assert (edge.implicit, edge.order_only, graph.edges[1].inputs, graph.defaults) == (
        ["dep"],
        ["order"],
        ["z"],
        ["all"],
    )


def test_a_deps_log_that_is_cut_anywhere():
    def path(name, number):
        return struct.pack("<I4si", 8, name, ~number)

    log = b"# ninjadeps\n\4\0\0\0" + path(b"a.o", 0) + path(b"a.h", 1) + struct.pack("<5I", 2**31 + 16, 0, 5, 0, 1)
    assert ninja.read_deps_log(log) == {"a.o": ["a.h"]}
    assert all(ninja.read_deps_log(log[:cut]) == {} for cut in range(len(log)))


def test_an_installers_temporary_folders_are_movable(tmp_path):
    (tmp_path / "setup.py").touch()
    assert tree_folders(["/tmp/tmpx/build", str(tmp_path), "/"]) == {"@tree": str(tmp_path), "@out": "/tmp/tmpx/build"}
    words = ["g++", "-c", "a.cpp", "-I/tmp/pip-build-env-k_3/overlay/lib/python3.12/site-packages/torch/include"]
    words += ["-isystem", "/opt/py/include/python3.12", "-DHOME=/other/site-packages", f"-isystem{tmp_path}/include"]
    (tmp_path / "pyvenv.cfg").touch()
    assert environments(read_compile(Invocation("/", words), {})) == {
        "@isolated0": "/tmp/pip-build-env-k_3",
        "@packages0": "/tmp/pip-build-env-k_3/overlay/lib/python3.12/site-packages",
        "@interpreter0": "/opt/py/include/python3.12",
        "@prefix0": str(tmp_path),
    }
