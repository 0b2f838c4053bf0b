"""A result depends on all that its compiler was seen to read, look for and run. Each story has a cache that is warm."""

import json
import re
import shutil

import pytest

from support.foreign import returned
from support.runs import both_ways

# `value COMMAND` compiles m.c and prints what its program returns.
PRELUDE = 'value() { $RUN "$@" -c m.c -o m.o 2> /dev/null; gcc m.o -o m; ./m; echo $?; }\n'
STORIES = {
    "an assembler on PATH": r"""
        echo '__asm__(".data\nv: .byte V\n.text"); extern char v; int main() { return v; }' > m.c
        mkdir near far; real=$(command -v as)
        assembler() { printf '#!/bin/sh\nexec %s --defsym V=%s "$@"\n' $real $2 > $1/as; chmod +x $1/as; }
        PATH=$PWD/near:$PWD/far:$PATH
        assembler far 1; value gcc; assembler far 2; value gcc; assembler near 3; value gcc
    """,
    "a specs file that another includes": r"""
        echo 'int main() { return V; }' > m.c; echo "%include <$PWD/inner.specs>" > outer.specs
        for v in 1 2; do printf '*cc1:\n+ -DV=%s\n\n' $v > inner.specs; value gcc -specs=outer.specs; done
    """,
    "an embedded file": r"""
        echo '__asm__(".data\nv: .inc" "bin \"v.bin\"\n.text"); extern char v; int main() { return v; }' > m.c
        for v in A B; do echo $v > v.bin; value gcc; done
    """,
    "a header in the sysroot": r"""
        printf '#if __has_include(<z.h>)\n#define V 2\n#else\n#define V 1\n#endif\nint main() { return V; }' > m.c
        mkdir -p root/usr/include; value gcc --sysroot=root; touch root/usr/include/z.h; value gcc --sysroot=root
    """,
    "a precompiled header": r"""
        printf '#include "p.h"\nint main() { return V; }' > m.c; echo '#define V 1' > p.h; echo '#define V 2' > q.h
        value gcc; gcc -c q.h -o p.h.gch; value gcc
    """,
    "a variable": r"""
        printf '#include <v.h>\nint main() { return V; }' > m.c
        for v in 1 2; do mkdir $v; echo "#define V $v" > $v/v.h; CPATH=$v value gcc; done
    """,
    "a macro in a pragma": r"""
        printf '#pragma pack(push, V)\nstruct s { char c; double d; };\nint main() { return sizeof(struct s); }' > m.c
        value clang -DV=1; value clang -DV=8
    """,
    "a macro that names an environment": r"""
        echo 'int main() { return sizeof DATA; }' > m.c
        for e in a bb; do mkdir -p $e/include $e/conda-meta; value gcc -I$PWD/$e/include -DDATA=\"$PWD/$e/x\"; done
    """,
    "a header that names an environment": r"""
        printf '#include <c.h>\nint main() { return sizeof DATA; }' > m.c
        for e in a bb; do
            mkdir -p $e/include $e/conda-meta; echo "#define DATA \"$PWD/$e/x\"" > $e/include/c.h
            value gcc -I$PWD/$e/include
        done
    """,
    "a link to an include folder": r"""
        printf '#include <v.h>\nint main() { return V; }' > m.c; mkdir 1 2 3
        for v in 1 2; do echo "#define V $v" > $v/v.h; done
        for to in 1 3; do ln -sfn $to current; value gcc -I1 -I2 -isystem current; done
    """,
    "whether equal headers are one file": r"""
        printf '#pragma once\n+1\n' | tee a.h > b.h; touch -d 2020-01-01 a.h b.h
        printf 'int main() { return 0\n#include "a.h"\n#include "b.h"\n; }' > m.c
        value gcc; touch b.h; value gcc
    """,
    "a file that is newer than the source": r"""
        printf '#pragma GCC dependency "g.y"\nint m;' > m.c
        for year in 2001 2090; do touch -d $year-01-01 g.y; $RUN gcc -Werror -c m.c 2> /dev/null; echo $?; done
    """,
    "a variable that a wrapper's other file reads": r"""
        echo '__asm__(".data\nv: .byte V\n.text"); extern char v; int main() { return v; }' > m.c; mkdir bin
        printf '#!/bin/sh\n. ./flags\nexec %s $flags "$@"\n' $(command -v as) > bin/as; chmod +x bin/as
        echo 'flags="--defsym V=$site"' > flags; for v in 1 2; do site=$v value gcc -Bbin/; done
    """,
    "a module of a wrapper, and a variable that it reads": r"""
        echo '__asm__(".data\nv: .byte V\n.text"); extern char v; int main() { return v; }' > m.c; mkdir bin
        printf '#!/usr/bin/python3\nimport os, sys, own\nos.execvp("as", ["as", own.flag, *sys.argv[1:]])' > bin/as
        echo 'import os; flag = "--defsym=V=" + os.environ["SITE"]' > bin/own.py; chmod +x bin/as
        /usr/bin/python3 -m compileall -q bin; for v in 1 2; do SITE=$v value gcc -Bbin/; done
        echo 'flag += "1"' >> bin/own.py; SITE=2 value gcc -Bbin/
    """,
    "the date of the file": r"""
        echo 'int main() { return __TIMESTAMP__[23]; }' > m.c
        for year in 2020 2021; do touch -d $year-06-01 m.c; value gcc; done
    """,
    "a comment that gcc reads": r"""
        printf 'int f(int x) { switch (x) {\ncase 1: x++;\n/* fall through */\ncase 2: x++; } return x; }' > m.c
        for _ in 1 2; do $RUN gcc -Wextra -Werror -c m.c 2> /dev/null; echo $?; sed -i '/fall/d' m.c; done
    """,
    "the locale": r"""
        echo 'void f() { int idle; }' > m.c
        for l in C.UTF-8 C; do LC_ALL=$l $RUN gcc -Wall -c m.c 2>&1 | grep -o 'variable [^ ]*'; done
    """,
    "a coloured warning in another checkout": r"""
        for d in a b; do mkdir $d; echo 'void f() { int idle; }' > $d/m.c
            (cd $d; $RUN gcc -Wall -fdiagnostics-color=always -c $PWD/m.c 2>&1 | grep -o "/./m.c:1:")
        done
    """,
    "a macro that names an environment, for nvcc": r"""
        echo 'const char* data = DATA;' > m.cu
        for e in a b; do
            p=$PWD/$e/site-packages; mkdir -p $p/x; $RUN nvcc -I$p/x -DDATA=\"$p/data\" -c m.cu 2> /dev/null
            grep -ao './site-packages/data' m.o
        done
    """,
    "a string that is put together from an environment's prefix": r"""
        printf '#define S(x) #x\n#define T(x) S(x)\nconst char* data = T(PREFIX/site-packages/data);' > m.cu
        for e in a b; do
            mkdir -p $e/site-packages/x; $RUN nvcc -I$PWD/$e/site-packages/x -DPREFIX=$PWD/$e -c m.cu 2> /dev/null
            grep -ao './site-packages/data' m.o
        done
    """,
    "the lines of warnings and remarks": r"""
        echo '__device__ int f(int x) { int idle = int(70000001); return x; }' > m.cu
        echo '__device__ int g() { return 1; } __global__ void k(int* p) { int unused; *p = g(); }' >> m.cu
        for _ in 1 2; do
            $RUN nvcc -c m.cu 2>&1 | grep -A1 'm.cu(' | tr -d '\n'; echo
            $RUN nvcc -opt-info inline -c m.cu 2>&1 | grep -o 'm.cu:[0-9]*'; sed -i '1i // More.' m.cu
        done
    """,
    "a warning of an unused name": r"""
        echo 'static const int idle = 2;' > m.cu
        for _ in 1 2; do $RUN nvcc -c m.cu 2>&1 | grep 'm.cu('; sed -i '1i // More.' m.cu; done
    """,
    "the lines of a wrapper's debug information": r"""
        printf '#!/bin/sh\nexec %s -g "$@"\n' $(command -v g++) > g++; chmod +x g++; echo 'int main() {}' > m.cu
        for _ in 1 2; do
            $RUN nvcc -ccbin $PWD/g++ -c m.cu 2> /dev/null; nm -l m.o | grep -o 'main.*'; sed -i '1i // More.' m.cu
        done
    """,
}
# The second compile of each could be a hit.
REPEATS = {
    "standard output": r"""echo '__asm__(".print \"three rows\"");' > m.c; $RUN gcc -c m.c""",
    "another file": r"""
        printf '*cc1:\n+ -fstack-usage\n\n' > specs; echo 'void f() {}' > m.c; $RUN gcc -specs=specs -c m.c; rm -v m.su
    """,
    "another file of a worker's": r"""
        printf '*cc1:\n+ -fstack-usage\n\n' > specs; echo 'void f() {}' > m.c
        $RUN gcc -Ix/torch/include -specs=specs -c m.c; rm -v m.su
    """,
    "another file of nvcc's host compiler": r"""
        printf '#!/bin/sh\nexec %s -fstack-usage "$@"\n' $(command -v g++) > g++; chmod +x g++
        echo 'void f() {}' > m.cu; $RUN nvcc -ccbin $PWD/g++ -c m.cu 2> /dev/null; rm -v m.su
    """,
    "an object that the build changes at once": r"""
        echo 'int m;' > m.c; $RUN sh -c 'gcc -c m.c && echo more >> m.o'; cksum < m.o
    """,
    "phony targets": r"""
        echo 'fun:g' > ignored; touch h.h; echo '#include "h.h"' > m.c
        $RUN clang -fsanitize=undefined -fsanitize-blacklist=ignored -MMD -MP -c m.c; cat m.d
    """,
    "a path in a message": r"""
        mkdir $turn; cd $turn; echo '#pragma message DATA' > m.c
        $RUN gcc -DDATA=\"${PWD%/*}/1/data\" -c m.c 2>&1 | grep -o './data'; cd ..
    """,
}


@pytest.mark.parametrize("story", STORIES)
def test_a_change_reaches_the_next_compile(empty, needs, story):
    needs(*(name for name in ("clang", "nvcc") if f" {name} " in STORIES[story]))
    plain, ours = both_ways(empty, PRELUDE + STORIES[story], wraps_script=False)
    lines = plain.stdout.splitlines()
    assert len(set(lines)) == len(lines) > 1
    assert ours.stdout == plain.stdout


@pytest.mark.parametrize("story", REPEATS)
def test_a_second_compile_does_all_that_the_first_did(empty, needs, story):
    needs(*(name for name in ("clang", "nvcc") if f" {name} " in REPEATS[story]))
    plain, ours = both_ways(empty, f"for turn in 1 2; do {REPEATS[story]}\ndone", wraps_script=False)
    assert ours.stdout == plain.stdout != b""


def outcome(project, *words, **environ):
    """What became of the one compile of a run, and all that the run says as data."""
    output = project.kiln("run", "--json", *words, **environ)
    data = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    return *data["outcomes"], json.dumps(data)


def test_what_cannot_be_observed_is_not_cached(empty):
    starts = f'#include <unistd.h>\nint main(int n, char** words) {{ return execv("{shutil.which("as")}", words); }}'
    empty.write({"as.c": starts, "bin/.keep": "", "m.c": "int m;"}).run("gcc", "-static", "as.c", "-o", "bin/as")
    for _ in range(2):
        result, said = outcome(empty, "--", "gcc", "-Bbin/", "-c", "m.c")
        assert result == "compiled" and "cannot be observed" in said


@pytest.mark.parametrize(("compiler", "source"), [("gcc", "m.c"), ("nvcc", "m.cu")])
def test_another_checkout_hits_unless_its_object_would_name_the_first(empty, needs, tmp_path, compiler, source):
    needs(compiler)

    def compile_in(name, code, *variables, maps=False):
        tree = empty.write({source: code}).copy_to(tmp_path / name)
        flags = [f"{'-Xcompiler=' * (compiler == 'nvcc')}-ffile-prefix-map={tree.root}=.", "-g"] * maps
        store = f"remote_cache={tmp_path / 'store'}"
        result, said = outcome(tree, store, *variables, "--", compiler, *flags, "-c", tree.root / source)
        return (
            result,
            "paths=any would hit" in said,
            f"{tree.root}/{source}".encode() in (tree.root / "m.o").read_bytes(),
        )

    names = "const char* name = __FILE__;"
    assert [compile_in(name, "int m;")[0] for name in "ab"] == ["compiled", "from the cache"]
    assert [compile_in(name, names) for name in "cd"] == [("compiled", False, True), ("compiled", True, True)]
    assert compile_in("e", names, "paths=any") == ("from the cache", False, False)
    assert [compile_in(name, names, maps=True)[0] for name in "fg"] == ["compiled", "from the cache"]


@pytest.mark.parametrize("flags", [[], ["-rdc=true"]], ids=["whole", "relocatable"])
def test_a_comment_fewer_architectures_and_another_environment_run_no_compiler(empty, needs, flags):
    needs("nvcc")
    header = "inline const char* where() { return __FILE__; }\n"
    empty.write({f"{name}/site-packages/x/x.h": header for name in "ab"})
    code = (
        "#include <x.h>\n__global__ void k(int* p) { *p = 1; }\nconst char* f() { k<<<1, 1>>>(0); return where(); }\n"
    )

    def compile_with(environment, comment, *numbers):
        targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in numbers]
        folder = f"-I{empty.root}/{environment}/site-packages/x"
        return empty.write({"m.cu": comment + code}).kiln("run", "--", "nvcc", *flags, *targets, folder, "-c", "m.cu")

    compile_with("a", "", 80, 90)
    assert "took 1 from the cache" in compile_with("b", "", 80, 90)
    assert "rebuilt 1 file from cached steps" in compile_with("b", "// More.\n", 80, 90)
    assert "rebuilt 1 file from cached steps" in compile_with("a", "", 80)


@pytest.mark.parametrize(
    "command",
    ["cd @ && NVCC -c m.cu", "cd @ && NVCC -Xcompiler=-ffile-prefix-map=$PWD=. -dc m.cu", "NVCC -c a/m.cu -o @/m.o"],
)
def test_equal_files_stay_two_modules(empty, toolkit, command):
    code = """
        template <class T> struct Count { static int n; }; template <class T> int Count<T>::n;
        extern int sum; namespace { struct Tag {}; int start = sum += ++Count<Tag>::n; }
    """
    empty.write({"a/m.cu": code, "b/m.cu": code, "sum.cpp": 'int sum; extern "C" int f() { return sum; }'})
    empty.environ["LIBRARY_PATH"] = ":".join(toolkit.library_dirs)
    for folder in "ab":
        empty.kiln("run", "--", "sh", "-c", command.replace("@", folder).replace("NVCC", "nvcc -Xcompiler=-fPIC"))
    empty.run("nvcc", "-shared", "-Xcompiler=-fPIC", "a/m.o", "b/m.o", "sum.cpp", "-o", "m.so")
    assert returned(empty.root / "m.so", "f") == [2]


def test_a_copy_in_another_folder_says_why_it_is_compiled(empty):
    empty.write({"one/m.c": "int m;", "two/m.c": "int m;"})
    said = empty.kiln("run", "--", "sh", "-c", "for folder in one two; do (cd $folder; gcc -c m.c); done")
    assert re.search(r"its path changed: \S*/one/m.c became \S*/two/m.c", said)


def test_a_light_file_needs_no_worker(empty):
    empty.write(
        {
            "m.c": "int m;",
            "bin/as": f'#!/bin/sh\ncut -d" " -f6 /proc/$$/stat > session\nexec {shutil.which("as")} "$@"\n',
        }
    )
    (empty.root / "bin/as").chmod(0o755)
    empty.kiln("run", "--", "sh", "-c", "cut -d' ' -f6 /proc/$$/stat > own; gcc -Bbin/ -c m.c")
    # A worker has a session of its own.
    assert (empty.root / "session").read_text() == (empty.root / "own").read_text()
