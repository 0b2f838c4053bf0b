"""Each object that is cut from a fused unit, against plain nvcc's of the same file."""

import re
import subprocess

import pytest

from kernelkiln.compilers.gcc.objects import ObjectFile
from kernelkiln.toolkits.binary import without_file_ids
from support.foreign import returned
from support.objects import strong_symbols, symbols

HEADER = """
    #pragma once
    #include <cstdio>
    #include <functional>
    #include <stdexcept>
    #include <typeinfo>
    int only_for_a(); int only_for_b();
    struct Counter { int n = 0; int operator()() { return ++n; } };
    static const std::function<int()> next_id = Counter{};
    static thread_local int per_thread;
    static __device__ int hits;
    static __constant__ int scale[2] = {1, 2};
    namespace { __global__ void reset() { hits = 0; } }
    template <class T> static int count() { static int n; return ++n; }
    template <class T> __device__ T per_type;
    inline __device__ int scaled(int x) { return x * scale[x & 1]; }
    template <int N, bool Odd> __global__ void add(int* p) { hits += scaled(N + Odd); per_type<char[N]>[0]++; }
    template <int N> int run(int* p) {
      if (p && N % 2) add<N, true><<<1, 1>>>(p);
      if (p && N % 2 == 0) add<N, false><<<1, 1>>>(p);
      return N;
    }
    namespace lib {
    template <class T> __global__ void copy(T* p) { p[0] = p[1]; }
    template <class T> int launch(T* p) noexcept { copy<<<1, 1>>>(p); return sizeof(T); }
    template <int N> int special(int* p);
    template <class T> struct Runner { virtual int go(T* p) { copy<<<1, 1>>>(p); return 1; } int idle() const; };
    template <class T> int Runner<T>::idle() const { return 7; }
    }
"""
FILES = {
    "common.h": HEADER,
    "a.cu": """
        #include "common.h"
        namespace { __global__ void own_a(int* p) { printf("a %d\\n", *p); } }
        __managed__ int managed_a;
        namespace lib {
        template int launch<float>(float*) noexcept;
        template struct Runner<short>;
        template <> int special<1>(int* p) { return run<11>(p); }
        }
        extern "C" int fa(int* p) {
          if (p) { own_a<<<1, 1>>>(p); reset<<<1, 1>>>(); return only_for_a() + managed_a; }
          std::function<int()> own = [] { return run<1>(nullptr); };
          return own() * 1000 + next_id() * 100 + count<int>() * 10 + ++per_thread;
        }
    """,
    "b.cu": """
        #include "common.h"
        extern "C" __global__ void own_b(int* p) { static int calls; *p = ++calls; }
        __constant__ float unused_b[3];
        namespace only_b { struct Own { virtual int value(); };
        int Own::value() { return only_for_b(); } }
        namespace lib {
        template __global__ void copy<double>(double*);
        template int Runner<long>::idle() const;
        template <> int special<2>(int* p) { return run<12>(p); }
        }
        extern "C" int fb(int* p) {
          std::function<int()> own = [p] { return run<2>(p); };
          try { throw std::runtime_error("caught"); } catch (const std::exception&) {}
          return own() * 1000 + next_id() * 100 + count<int>() * 10 + ++per_thread;
        }
    """,
    "c.cu": '#include "common.h"\n',
    "rest.cpp": "int only_for_a() { return 1; }\nint only_for_b() { return 2; }\n",
}
HARDENING = "-fstack-protector-strong,-fstack-clash-protection,-fno-plt,-D_FORTIFY_SOURCE=2,-fvisibility-inlines-hidden"
FLAGS = {
    "unoptimised": "-arch=sm_80",
    "ptx-without-a-cubin": "-arch=sm_90a -O1",
    "architectures": "-O3 -lineinfo -gencode=arch=compute_80,code=sm_80 "
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
    "debug-hardened": f"-gencode=arch=compute_80,code=sm_80 -O2 -g -Xcompiler={HARDENING}",
}
QUICK_FLAGS = ("unoptimised", "architectures")


def build_both(project, nvcc, flags, names="abc", fuse="fuse=4"):
    """The objects in `plain` and `ours`. Returns what the run said."""
    for folder in ("plain", "ours"):
        rule = f"rule cu\n  command = {nvcc} {flags} -Xcompiler=-fPIC -c $in -o $out\n"
        project.write({f"{folder}/build.ninja": rule + "".join(f"build {n}.o: cu ../{n}.cu\n" for n in names)})
    project.run("ninja", "-C", "plain")
    return project.kiln("run", fuse, "jobs=1", "--", "ninja", "-C", "ours")


def on_device(cuobjdump, path):
    listing = cuobjdump._run(["-symbols", "-ptx", path])
    found = re.findall(r"STT_OBJECT +STB_\w+ +\w+ +([A-Za-z_]\S*)|\.entry (\w+)", listing)
    return cuobjdump.sass(path), sorted(without_file_ids("".join(names)) for names in found), cuobjdump.images(path)


def assert_like_plain(project, toolkit, cuobjdump, flags):
    assert "(3 fused)" in build_both(project.write(FILES), toolkit.nvcc, flags)
    for name in "abc":
        plain, ours = (project.root / folder / f"{name}.o" for folder in ("plain", "ours"))
        assert strong_symbols(ours) == strong_symbols(plain)
        assert symbols(ours, "U") <= symbols(plain, "U")
        assert {n for n in symbols(ours, "WV") if "3lib" in n} == {n for n in symbols(plain, "WV") if "3lib" in n}
        assert on_device(cuobjdump, ours) == on_device(cuobjdump, plain)
    for folder in ("plain", "ours"):
        files = [f"{folder}/{name}.o" for name in "cba"]
        link = [
            "-shared",
            "-fPIC",
            "rest.cpp",
            *files,
            "-Wl,--no-undefined,--fatal-warnings",
            "-lcudart_static",
            "-lrt",
        ]
        project.run("g++", *link, *(f"-L{path}" for path in toolkit.library_dirs), "-ldl", "-o", f"{folder}.so")
    calls = "import ctypes; l = ctypes.CDLL('./%s.so'); print([l[f](None) for f in ('fa', 'fb', 'fa', 'fb')])"
    assert project.python("-c", calls % "ours") == project.python("-c", calls % "plain") == "[1111, 2111, 1222, 2222]\n"


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK_FLAGS else pytest.mark.slow) for n in FLAGS])
def test_each_object_has_what_plain_nvccs_has(empty, toolkit, cuobjdump, needs, name):
    needs("ninja")
    assert_like_plain(empty, toolkit, cuobjdump, FLAGS[name])
    if "-g" in FLAGS[name].split():
        address = re.search(r"(\w+) T fb\n", empty.run("nm", "ours.so"))[1]
        assert re.match(r".*/b\.cu:12\b", empty.run("addr2line", "-e", "ours.so", address))
        dumps = [empty.run("readelf", "--debug-dump=frames,decodedline", f"{each}/b.o") for each in ("ours", "plain")]
        our_warnings, plain_warnings = (set(re.findall(r"Warning.*", dump)) for dump in dumps)
        assert our_warnings <= plain_warnings


@pytest.mark.slow
@pytest.mark.parametrize("way", ["fuse=off", "fuse=2"], ids=["alone", "forked"])
def test_ptx_that_is_only_embedded_is_checked_as_nvcc_does(empty, toolkit, cuobjdump, needs, way):
    needs("ninja")
    code = "#include <torch/all.h>\nstatic int started = start();\n"
    code += '__global__ void k@() {\n#ifndef __CUDA_ARCH_FEAT_SM90_ALL\nasm("%s;");\n#endif\n}\n'
    empty.write({"torch/all.h": "int start();"} | {f"{n}.cu": code.replace("@", n) % "exit" for n in "ab"})
    output = build_both(empty, toolkit.nvcc, "-arch=sm_90a -I..", "ab", way)
    assert (", forked" in output) == (way != "fuse=off")
    assert on_device(cuobjdump, empty.root / "ours/a.o") == on_device(cuobjdump, empty.root / "plain/a.o")
    empty.write({"a.cu": code.replace("@", "a") % "no_such_instruction"})
    assert "no_such_instruction" in empty.run("ninja", "-C", "plain", fails=True)
    assert "no_such_instruction" in empty.kiln("run", way, "--", "ninja", "-C", "ours", fails=True)


@pytest.mark.slow
def test_cuda_12_is_cut_too(empty, cuda_12, cuobjdump, needs):
    needs("ninja")
    assert_like_plain(empty, cuda_12, cuobjdump, "-ccbin=g++ " + FLAGS["architectures"])


def test_a_weak_definition_and_start_up_code_of_a_header_are_in_every_object(empty, toolkit):
    header = '#include <cstdio>\n[[gnu::weak]] int helper() { return 1; }\nstatic int started = std::puts("started");\n'
    files = {f"{name}.cu": f'#include "h.h"\nint f{name}() {{ return 2; }}\n' for name in "ab"}
    empty.write(files | {"h.h": header, "main.cpp": "int main() {}"})
    assert "(2 fused)" in build_both(empty, toolkit.nvcc, "-arch=sm_80 -O2", "ab")
    for name in "ab":
        assert symbols(empty.root / f"ours/{name}.o", "TW") == {"_Z6helperv", f"_Z2f{name}v"}
    libraries = (f"-L{path}" for path in toolkit.library_dirs)
    empty.run("g++", "main.cpp", "ours/a.o", "ours/b.o", *libraries, "-lcudart_static", "-ldl", "-lrt")
    assert empty.run("./a.out") == "started\n" * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "first", "says"),
    [
        (
            "inline int added; template <int N> struct R { static inline int id = added += N; };",
            "int use() { return R<5>::id; }",
            "'R' may run code when the program starts",
        ),
        (
            "inline int added; template <int N> static int id = added += N;",
            "void use() { (void)id<5>; }",
            "'id' may run code when the program starts",
        ),
        (
            "inline int added;",
            "static const int copied = added + 1;\nint use() { return copied; }",
            "'copied' may run code",
        ),
        (
            "inline int added; class P { template <int N> static int f() { return N; } };",
            "template int P::f<1>();",
            "the address of an explicit instantiation or specialisation cannot be taken",
        ),
    ],
    ids=["member of a template", "static variable template", "constant", "private"],
)
def test_what_only_the_compilers_show_is_compiled_apart(empty, toolkit, header, first, says):
    files = {"a.cu": f'#include "h.h"\n{first}\n', "b.cu": '#include "h.h"\nextern "C" int fb() { return added; }\n'}
    output = build_both(empty.write(files | {"h.h": header}), toolkit.nvcc, "-arch=sm_80 -O2", "ab")
    assert says in output and "(0 fused" in output
    empty.run(toolkit.nvcc, "-shared", *(f"-L{path}" for path in toolkit.library_dirs), "ours/b.o", "-o", "b.so")
    assert returned(empty.root / "b.so", "fb") == [0]


def test_a_flag_that_cannot_be_cut_is_named_once(empty, toolkit):
    empty.write({f"{name}.cu": f"#include <cstdio>\nint f{name}() {{ return 1; }}\n" for name in "ab"})
    output = build_both(empty, toolkit.nvcc, "-arch=sm_80 -Xcompiler=-fsanitize=address", "ab")
    assert (output.count("nothing is fused under -fsanitize=address"), "(0 fused" in output) == (1, True)


def test_an_object_with_more_sections_than_its_header_can_count(tmp_path):
    code = "".join(
        f'.section .data.v{n},"aw"\n.globl v{n}\n.type v{n},@object\nv{n}: .long {n}\n' for n in range(66000)
    )
    subprocess.run(["as", "-o", tmp_path / "all.o"], input=code.encode(), check=True)
    file = ObjectFile((tmp_path / "all.o").read_bytes())
    kept = {
        number: symbol.section for number, symbol in enumerate(file.symbols) if symbol.is_entity and symbol.name != "v7"
    }
    contents = {section: file.sections[section].data for section in kept.values()}
    (tmp_path / "part.o").write_bytes(file.part(contents, {}, kept, bytes))
    assert symbols(tmp_path / "part.o", "D") == {f"v{n}" for n in range(66000) if n != 7}
    subprocess.run(["gcc", "-shared", "-z", "noexecstack", "part.o", "-o", "part.so"], cwd=tmp_path, check=True)
    read = "import ctypes; print(ctypes.c_int.in_dll(ctypes.CDLL('./part.so'), 'v65999').value)"
    assert subprocess.check_output(["python3", "-c", read], cwd=tmp_path) == b"65999\n"
