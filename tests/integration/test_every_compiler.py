"""Every kind of compile is cached, or has a reason why not."""

import os
import shutil
import sys

import pytest

from support.foreign import cuda_files, returned
from support.runs import both_ways

# A toolchain for HIP: a command that compiles for gfx942, such as `hipcc --offload-arch=gfx942`.
HIP = os.environ.get("TEST_HIP_COMPILER")


def twice(project, script):
    """Plainly and under `run`, which must agree. Returns what that run said, and what a second one does."""
    plain, ours = both_ways(project, script)
    assert (ours.status, ours.stdout, ours.stderr) == (0, plain.stdout, plain.stderr)
    again = project.kiln("run", "--", "bash", "-c", script)
    assert all(line in again for line in plain.stdout.decode().splitlines())
    return ours.said, again


@pytest.mark.parametrize("c, cxx", [("gcc", "g++"), ("clang", "clang++"), ("clang-16", "clang++-16")])
def test_c_and_cxx_with_their_objects_and_depfiles(empty, needs, c, cxx):
    needs(c, cxx)
    names = [f"{'h' * (number * 7 % 61 + 1)}{' ' * (number % 4 == 0)}{number}.h" for number in range(24)]
    text = (
        "".join(f'#include "{name}"\n' for name in names)
        + '#include <stddef.h>\n#if __has_include("probed.h")\n#endif\n'
    )
    empty.write({name: f"// {name}\n" for name in [*names, "probed.h"]} | {"a.c": f"{text}int a = sizeof 'c';\n"})
    script = f"""set -e
        {c} -c a.c -MD -MP; cat a.d; cksum a.o
        {cxx} -w -c ./a.c -MMD -MQ target -o ./b.o; cat b.d; cksum b.o
        {c} -x c++ -O2 -c a.c -o c.o; cksum c.o
    """
    first, second = twice(empty, script)
    assert "compiled 3 files" in first and "took 3 from the cache" in second


def test_nvccs_other_products(empty, toolkit, fake_gpus):
    empty.write(cuda_files(2) | {"host.cpp": 'extern "C" int host() { return 3; }\n'})
    empty.environ |= fake_gpus("80") | {"LIBRARY_PATH": ":".join(toolkit.library_dirs)}
    script = """set -e
        nvcc -arch=sm_80 -ptx src/k1.cu -MD; cksum k1.ptx k1.d
        nvcc -arch=sm_80 --cubin src/k1.cu -o x.cubin; cksum x.cubin
        nvcc -arch=sm_80 -fatbin src/k1.cu; cksum k1.fatbin
        nvcc -gencode arch=compute_80,code=lto_80 -dc src/k1.cu -o lto.o; nm lto.o | grep -c " T k1"
        nvcc -Xcompiler=-fPIC -c host.cpp -MD; cksum host.d
        nvcc -arch=sm_80 -Xcompiler=-fPIC -shared src/k1.cu host.o src/k2.cu -lm -o all.so
    """
    assert "took 7 from the cache" in twice(empty, script)[1]
    assert returned(empty.root / "all.so", "k1", "k2", "host") == [1, 2, 3]


def test_native_is_cached_by_the_gpus_that_the_compiler_sees(empty, fake_gpus):
    empty.write(cuda_files(1))
    for gpus, expected in (("80", "compiled 1 file"), ("90", "compiled 1 file"), ("80", "took 1 from")):
        variables = [f"{name}={value}" for name, value in fake_gpus(gpus).items()]
        assert expected in empty.kiln("run", "--", "env", *variables, "nvcc", "-arch=native", "-ptx", "src/k1.cu")
        assert f".target sm_{gpus}" in (empty.root / "k1.ptx").read_text()


DEVICE_ONLY = '#if defined(__HIP_DEVICE_COMPILE__)\n#include "device.h"\n#else\n#define VALUE 0\n#endif\n'


@pytest.mark.parametrize(
    "compiler", ["clang++-16 --offload-arch=gfx90a -nogpuinc -nogpulib", HIP], ids=["bare", "whole"]
)
def test_hip_gives_the_same_objects_and_knows_the_headers_of_every_pass(empty, needs, compiler):
    if compiler is None:
        pytest.skip("TEST_HIP_COMPILER names no HIP toolchain")
    needs(compiler.split()[0], *["ld.lld-16"] * (compiler != HIP))
    kernel = '__attribute__((device)) int value = VALUE;\nextern "C" int host() { return 1; }\n'
    empty.write({"a.hip": "#include <stddef.h>\n" + DEVICE_ONLY + kernel, "device.h": "#define VALUE 1\n"})
    script = f"{compiler} -c a.hip -o a.o -MD && {compiler} -c a.hip -o b.o -MMD && cksum ?.o ?.d"
    assert "took 2 from the cache" in twice(empty, script)[1]
    empty.write({"device.h": "#define VALUE 2\n"})
    assert empty.run("sh", "-c", script) in empty.kiln("run", "--", "sh", "-c", script)


def test_each_compile_that_is_not_cached_is_counted_by_its_reason(empty):
    empty.write({"a.cpp": "int main() {}\n", "b.c": "const char* b = __DATE__;\n"})
    script = "g++ a.cpp -o a; g++ a.cpp -O2 -o b; g++ -c a.cpp -save-temps; gcc -c b.c; gcc -S b.c"
    output = empty.kiln("run", "--", "sh", "-c", script)
    assert "not cached, 2 compiles: it compiles and links in one step" in output
    assert "not cached, 1 compile: -save-temps may have effects" in output
    assert "not cached, 1 compile: it uses the date" in output
    assert "not cached, 1 compile: it does not make one object" in output


def test_another_environment_with_the_same_headers_hits(empty):
    empty.write({"a.cpp": "#include <lib.h>\nconst char* a() { return where(); }\n"})

    def build(name, text, *variables):
        folder = empty.root.with_name(name) / "lib/python3.12/site-packages/lib"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "lib.h").write_text(f"inline const char* where() {{ return {text}; }}\n")
        (folder.parents[3] / "pyvenv.cfg").touch()
        output = empty.kiln(
            "run", *variables, "--", "g++", f"-I{folder}", f"-I{folder.parents[3]}/include", "-c", "a.cpp"
        )
        return "took 1 from" in output, f"/{name}/".encode() in (empty.root / "a.o").read_bytes()

    assert build("one", "__FILE__") == (False, True)
    assert build("two", "__FILE__") == (True, False)
    assert build("two", "__FILE__", "paths=exact") == (False, True)
    assert build("three", "__FILE__ + 1") == (False, True)


def test_a_header_that_is_reached_from_inside_the_tree_is_the_one_beside_this_copy(empty):
    for value, name in enumerate(("one", "two")):
        empty.write(
            {f"{name}/tree/a.c": '#include "../v.h"\nint a() { return V; }\n', f"{name}/v.h": f"#define V {value}\n"}
        )
        script = f"cd {name}/tree; {sys.executable} -m kernelkiln run -- gcc -fPIC -c $PWD/a.c; gcc -shared a.o -o a.so"
        empty.run("sh", "-c", script)
        assert returned(empty.root / name / "tree/a.so", "a") == [value]


@pytest.mark.parametrize("line", ["", "touch stamp\n"], ids=["passes on", "does more"])
def test_a_wrapper_is_run_for_a_hit_unless_it_only_passes_its_arguments_on(empty, line):
    note = 'case " $* " in *" -c "*) echo x >> calls;; esac\n'
    empty.write({"a.c": "int a;\n", "my-gcc": f'#!/bin/sh\n{note}{line}exec {shutil.which("gcc")} "$@"\n'})
    (empty.root / "my-gcc").chmod(0o755)
    for _ in range(2):
        output = empty.kiln("run", "--", "./my-gcc", "-c", "a.c")
    assert "took 1 from the cache" in output and (empty.root / "calls").read_text().count("x") == 1 + bool(line)


def test_pytorch_is_told_to_leave_its_launcher_out(empty, needs):
    needs("ccache")
    assert "TORCH_NO_COMPILER_WRAPPER=1" in empty.kiln("run", "--", "env")
    assert "TORCH_NO_COMPILER_WRAPPER=\n" in empty.kiln("run", "--", "env", TORCH_NO_COMPILER_WRAPPER="")
