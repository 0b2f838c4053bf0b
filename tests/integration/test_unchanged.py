"""A compile under `kernelkiln run` does what it does without. Pipes and links stand in for devices."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.foreign import cuda_files, returned
from support.runs import both_ways

KERNEL = "__global__ void k(int* p) { *p = 1; }\n"
VALUE = 'extern "C" int value() { return VALUE; }\n'


@pytest.fixture
def tree(empty, toolkit, needs):
    needs("nvcc", "make", "ninja")
    empty.environ |= {"LIBRARY_PATH": ":".join(toolkit.library_dirs), "BIN": toolkit.bin}
    return empty.write({"k.cu": KERNEL, "x.cpp": "int f() { return 1; }\n"})


def assert_same(tree, script, *variables):
    plain, ours = both_ways(tree, script, *variables)
    assert (ours.status, ours.stdout, ours.stderr) == (plain.status, plain.stdout, plain.stderr)
    return plain, ours


def compiled(outcome):
    return int(re.search(r"compiled (\d+) files? in", outcome.said)[1])


def test_a_host_compile_keeps_its_streams_descriptors_and_umask(tree):
    script = """
        g++ -c x.cpp -Wa,-adhln | grep -c _Z1fv:; g++ -c x.cpp -MD -MF - | grep -c x.cpp
        echo 'int z;' | g++ -c x.cpp -include /dev/stdin -o z.o; nm z.o
        g++ -c x.cpp -include <(echo 'int y;'); nm x.o
        umask 077; rm x.o; g++ -c x.cpp <&- >&-; stat -c %a x.o; nvcc -c k.cu -dryrun 2>&1 | grep -c ptxas
    """
    plain, _ = assert_same(tree, script)
    assert plain.stdout.count(b" B ") == 2


def test_a_served_compile_writes_with_the_callers_umask_through_links_pipes_and_descriptors(tree):
    script = """
        umask 027; nvcc -c k.cu -MD; stat -c %a k.o k.d
        ln k.o second-name; ln -s real.d link.d; nvcc -c k.cu -MD -MF link.d; stat -c '%F %h' link.d k.o; cmp real.d k.d
        mkfifo pipe; cat pipe > from-pipe & nvcc -c k.cu -MD -MF pipe; wait; stat -c %F pipe; cmp from-pipe k.d
        nvcc -c k.cu -MD -MF /proc/self/fd/5 5> from-five; cmp from-five k.d; ls -A
    """
    plain, ours = assert_same(tree, script)
    assert (plain.stderr, compiled(ours), "other compile" in ours.said) == (b"", 1, False)


def test_an_object_that_is_no_new_file_is_left_to_the_assembler(tree):
    script = """
        touch real.o own.o; ln -s real.o link.o; chmod 600 own.o; mkfifo pipe.o; exec 5<> pipe.o
        for name in link own pipe; do nvcc -c k.cu -o $name.o 2>&1 | grep -c rror; done
        stat -c '%F %a' link.o real.o own.o pipe.o
    """
    assert "ran 3 other compiles" in assert_same(tree, script)[1].said


def test_what_only_the_callers_process_can_read_or_may_do(tree):
    script = """
        echo 'int z;' | nvcc -c in.cu 2>&1 | grep -c rror; nm in.o | grep -c ' z$'
        nvcc -c k.cu --options-file <(echo -o named.o); ls named.o
        (ulimit -f 1; nvcc -c k.cu; echo limited $?) 2> /dev/null
    """
    tree.write({"in.cu": '#ifndef __CUDA_ARCH__\n#include "/dev/stdin"\n#endif\n'})
    assert b"limited 0" not in assert_same(tree, script)[0].stdout


def test_what_nvcc_refuses_is_refused_although_the_object_is_at_hand(tree):
    mistakes = ["-o no/folder.o", "-MF k.d", "-MP", "-t many", "-MD -MF no/k.d", "-o .", "-dc -rdc=false", "-MQ x"]
    script = "nvcc -c k.cu; TMPDIR=/no/such/folder nvcc -c k.cu 2>&1 | cut -c -30\n"
    script += "".join(f"nvcc -c k.cu {words}; echo $?\n" for words in mistakes) + "ls"
    assert assert_same(tree, script)[0].stdout.count(b"1\n") >= 5


def test_warnings_and_errors_are_nvccs_own_also_from_the_cache(tree):
    code = "__global__ void k() { int unused; }\nint f(unsigned a, int b) { return a < b; }\n"
    script = "export LC_ALL=C.UTF-8; nvcc -c w.cu -Xcompiler -Wall -arch=sm_80; nvcc -c e.cu -MD; echo $?; ls"
    plain, ours = assert_same(tree.write({"w.cu": code, "e.cu": "int broken = ;"}), script)
    assert ("‘int’".encode() in plain.stderr, compiled(ours), "1 failed" in ours.said) == (True, 1, True)
    again = tree.kiln("run", "--", "bash", "-c", f"exec 2> again; {script}")
    assert ("took 1 from the cache" in again, (tree.root / "again").read_bytes()) == (True, plain.stderr)


DEPENDENT = {
    "system/s.h": '#include "t.h"\n',
    "system/t.h": "",
    "my src/own#$.h": "#include <s.h>\n#include <cstdio>\n#if __has_include(<t.h>)\n#endif\n",
    "my src/é.h": '#pragma GCC system_header\n#include "below.h"\n',
    **dict.fromkeys(["my src/below.h", "my src/80.h", "my src/90.h", "my src/host.h", "forced.h"], ""),
    "my src/all.h": '#include "own#$.h"\n#include "../my src/./é.h"\n#if __CUDA_ARCH__ == 800\n#include "80.h"\n'
    '#elif __CUDA_ARCH__\n#include "90.h"\n#else\n#include "host.h"\n#endif\n',
    **{f"my src/{name}.cu": f'#include "all.h"\n__global__ void kernel_{name}() {{}}\n' for name in "ab"},
}


@pytest.mark.parametrize(("fuse", "host"), [("2", "g++"), ("off", "clang++")])
def test_depfiles_are_nvccs_own_byte_for_byte_also_in_another_checkout(tree, installed, needs, tmp_path, fuse, host):
    needs(host)
    targets = "-gencode arch=compute_90,code=sm_90 -gencode arch=compute_80,code=sm_80"
    nvcc = f'{installed}/bin/nvcc -ccbin {host} {targets} -isystem "$PWD/system" -include forced.h -w'
    lines = [f"{nvcc} -c 'my src/{n}.cu' {own}" for n, own in (("a", "-MMD -MP"), ("b", "-MD -MT 'x $y'"))]
    files = DEPENDENT if host == "g++" else {k.replace("é", "e"): v.replace("é", "e") for k, v in DEPENDENT.items()}
    tree.write(files | {"build.sh": "\n".join([*lines, "cat a.d b.d"])})
    plain, ours = assert_same(tree, "sh build.sh", f"fuse={fuse}")
    assert (f"({2 * (fuse == '2')} fused)" in ours.said, "other compile" in ours.said) == (True, False), ours.said
    other = tree.copy_to(tmp_path / "other")
    assert "took 2 from the cache" in other.kiln("run", f"fuse={fuse}", "--", "sh", "-c", "sh build.sh > both")
    assert (other.root / "both").read_bytes() == plain.stdout.replace(bytes(tree.root), bytes(other.root))


def test_a_cached_warning_names_this_checkout(tree, tmp_path):
    other = tree.write({"w.cu": "void f() { int unused; }"}).copy_to(tmp_path / "other")
    for each in (tree, other):
        output = each.kiln("run", "--", "nvcc", "-c", each.root / "w.cu")
    assert ("took 1 from the cache" in output, output.startswith(f"{other.root}/w.cu(1): warning")) == (True, True)


def test_an_option_that_only_this_nvcc_knows_is_not_guessed_at(tree, unchecked):
    with open(f"{unchecked(tree).environ['PYTHONPATH']}/kernelkiln/compilers/nvcc/flags.py", "a") as table:
        table.write("\ndel _SWITCH_NAMES['-lineinfo']\n")
    output = tree.kiln("run", "--", "nvcc", "-lineinfo", "-c", "k.cu")
    assert ("-lineinfo is newer than this kernelkiln" in output, "ran 1 other compile" in output) == (True, True)


def test_looking_ahead_runs_no_step_of_a_makefile(tree, needs):
    needs("cmake")
    lists = """
        cmake_minimum_required(VERSION 3.24)
        project(p CUDA)
        add_subdirectory("my src")
    """
    inner = """
        add_library(tree SHARED k1.cu k2.cu)
        target_compile_definitions(tree PRIVATE "TEXT=\\"a b\\"" BASE=10)
        add_custom_command(TARGET tree POST_BUILD COMMAND $(MAKE) -v && echo ran >> ${CMAKE_BINARY_DIR}/count)
    """
    files = {f"my {name}": text for name, text in cuda_files(2).items()}
    tree.write(files | {"CMakeLists.txt": lists, "my src/CMakeLists.txt": inner})
    tree.run("cmake", "-G", "Unix Makefiles", "-B", "out", "-DCMAKE_CUDA_ARCHITECTURES=80-real")
    assert "compiled 2 files in 1 unit (2 fused);" in tree.kiln("run", "fuse=2", "--", "cmake", "--build", "./out")
    assert (tree.root / "out/count").read_text() == "ran\n"
    assert returned(tree.root / "out/my src/libtree.so", "k1", "k2") == [11, 12]


def test_a_worker_has_the_callers_priority(tree):
    wrapper = '#!/bin/sh\ncase "$*" in *cudafe1*) nice > niceness;; esac\nexec g++ "$@"\n'
    (tree.write({"my-g++": wrapper}).root / "my-g++").chmod(0o755)
    assert compiled(assert_same(tree, "nice -n 7 nvcc -ccbin ./my-g++ -c k.cu; cat niceness")[1]) == 1


def linked_value(tree, script, *variables):
    output = tree.kiln("run", *variables, "--", "sh", "-ec", script)
    tree.run("nvcc", "-shared", "v.o", "-o", "v.so")
    return returned(tree.root / "v.so", "value")[0], "compiled 1 file" in output


def test_nvcc_is_found_by_its_name_and_its_gcc_beside_it(tree, toolkit):
    """As in a Spack view, its own file lies in a package that has nothing else."""
    view, package = tree.root / "view", tree.root / "package/bin"
    shutil.copytree(Path(toolkit.bin).parent, view, copy_function=os.symlink, symlinks=True)
    package.mkdir(parents=True)
    (view / "bin/nvcc").unlink()
    (view / "bin/nvcc").symlink_to(shutil.copy(f"{toolkit.bin}/nvcc", package))
    script, found = f"{view}/bin/nvcc -Xcompiler -fPIC -c v.cu", []
    for value in (1, 2):
        tree.write({"v.cu": VALUE, "view/bin/gcc": f'#!/bin/sh\nexec {shutil.which("gcc")} -DVALUE={value} "$@"\n'})
        (view / "bin/gcc").chmod(0o755)
        found.append(linked_value(tree, script))
    assert found == [(1, True), (2, True)]


def test_a_host_compiler_that_reads_its_environment_or_is_switched_in_a_run(tree):
    wrapper = '#!/bin/sh\nexec g++ -DVALUE=%s "$@"\n'
    tree.write({"v.cu": VALUE, "one": wrapper % "$WANTED", "two": wrapper % 30})
    compile_it = "nvcc -ccbin ./my-g++ -Xcompiler -fPIC -c v.cu"
    tree.run("sh", "-c", "chmod +x one two; ln -s one my-g++")
    assert [linked_value(tree, f"WANTED={n} {compile_it}") for n in (1, 2, 1)] == [(1, True), (2, True), (1, False)]
    assert linked_value(tree, f"export WANTED=1; {compile_it}; ln -sf two my-g++; {compile_it}")[0] == 30


NINJA = """
rule cu
  command = $launcher nvcc -arch=sm_80 -Xcompiler=-fPIC --options-file $out.rsp -c $in -o $out
  rspfile = $out.rsp
  rspfile_content = -DBASE=10
build k1.o: cu src/k1.cu
build k2.o: cu src/k2.cu
"""


def test_a_response_file_that_was_left_behind_is_not_read_ahead(tree):
    tree.write({**cuda_files(2), "build.ninja": NINJA, "k1.o.rsp": "-DBASE=70", "k2.o.rsp": "-DBASE=70"})
    assert "compiled 2 files in 1 unit (2 fused);" in tree.kiln("run", "fuse=2", "--", "ninja", "-j1")
    tree.run("nvcc", "-shared", "k1.o", "k2.o", "-o", "k.so")
    assert returned(tree.root / "k.so", "k1", "k2") == [11, 12]


def test_what_was_compiled_ahead_is_not_delivered_under_another_environment(tree):
    rule = "all: k1.o k2.o\nk2.o: export CPATH = other\n%.o: src/%.cu\n\tnvcc -Xcompiler=-fPIC -include base.h -c $<\n"
    tree.write({**cuda_files(2), "Makefile": rule, "usual/base.h": "", "other/base.h": "#define BASE 10\n"})
    tree.kiln("run", "fuse=2", "--", "make", CPATH="usual")
    tree.run("nvcc", "-shared", "k1.o", "k2.o", "-o", "k.so")
    assert returned(tree.root / "k.so", "k1", "k2") == [1, 12]


HOOK = "import subprocess, sys; subprocess.run(sys.argv[2:], check=True)"


@pytest.mark.parametrize(
    ("hook", "is_temporary", "reused"),
    [("build_wheel", True, True), ("build_wheel", False, False), ("build_editable", True, False)],
)
def test_only_a_wheel_from_a_temporary_folder_may_name_another_one(tree, tmp_path, hook, is_temporary, reused):
    tree.write({"setup.py": "", "v.cu": 'extern "C" const char* where() { return __FILE__; }\n'})
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    first, second = (tree.copy_to((temporary if is_temporary else tmp_path) / name / "build") for name in "ab")
    for each in (first, second):
        command = [sys.executable, "-c", HOOK, hook, "nvcc", "-c", each.root / "v.cu"]
        each.kiln("run", "--", *command, TMPDIR=str(temporary))
    assert bytes((first if reused else second).root / "v.cu") in (second.root / "v.o").read_bytes()


def test_verbose_compiles_wait_for_the_budget(tree):
    tree.kiln(
        "run", "jobs=1", "--", "sh", "-c", "nvcc --verbose -c k.cu & g++ -v -c x.cpp & nvcc -v -c x.cpp -o y.o; wait"
    )
    spans = sorted((job["began"], job["ended"]) for job in tree.json("report")["jobs"])
    assert (len(spans), sorted(time for span in spans for time in span)) == (
        3,
        [time for span in spans for time in span],
    )


def test_compiles_that_feed_each_other_do_not_wait_for_ever_on_one_core(tree):
    script = "mkfifo p.h; g++ -c x.cpp -include p.h & sleep 0.3; g++ -c x.cpp -o y.o; echo 'int z;' > p.h; wait; nm x.o"
    assert b" z\n" in assert_same(tree, script, "jobs=1")[1].stdout


def test_cxx20_modules_with_clang_cmake_and_ninja(empty, needs):
    needs("cmake", "ninja")
    versions = [n for n in range(30, 15, -1) if shutil.which(f"clang-scan-deps-{n}") and shutil.which(f"clang++-{n}")]
    if not versions:
        pytest.skip("no clang 16 or newer with clang-scan-deps is installed")
    lists = """
        cmake_minimum_required(VERSION 3.28)
        project(p CXX)
        set(CMAKE_CXX_STANDARD 20)
        set(CMAKE_CXX_EXTENSIONS OFF)
        add_executable(app main.cpp)
        target_sources(app PRIVATE FILE_SET CXX_MODULES FILES answer.cppm)
    """
    module = "export module answer;\nexport int answer() { return 42; }\n"
    main = 'import answer;\nextern "C" int printf(const char*, ...);\nint main() { printf("is %d", answer()); }\n'
    empty.write({"CMakeLists.txt": lists, "answer.cppm": module, "main.cpp": main})
    script = f"cmake -GNinja -B out -DCMAKE_CXX_COMPILER=clang++-{versions[0]} && cmake --build out && out/app"
    assert "is 42" in empty.kiln("run", "--", "sh", "-c", script)
