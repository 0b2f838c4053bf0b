"""Pairs of files in which a neighbour in one translation unit can change an object, and what tells objects apart."""

import platform
import re
import subprocess
import sys
from collections import Counter
from typing import NamedTuple

from kernelkiln.compilers.gcc.objects import ObjectFile
from kernelkiln.sharing.cut.kernels import SMALL_TEXT_BYTES
from kernelkiln.toolkits.binary import without_file_ids

FUSES = "(2 fused)"
WITH_FMA = "-Xcompiler=-mfma" if platform.machine() == "x86_64" else ""
# With this in its header, a unit's members are not compiled alone as well.
PADDING = f'static_assert(true, "{"x" * 2**15}");\n' * (SMALL_TEXT_BYTES // 2**15)


class Code(NamedTuple):
    """What a file declares, and what its function returns."""

    declarations: str = ""
    value: str = "0"


class Pair(NamedTuple):
    """`says` is what a run says of it. `says_if_large` is for large headers, where None stands for a known limit."""

    says: str
    header: str
    first: Code
    second: Code
    flags: str = ""
    says_if_large: str | None = ""


# `optional_step` and `profiler_mark` are defined nowhere.
REST = """\
struct Step { const char* name; int (*run)(); };
int enrolled; volatile float input = 0.3f; struct plan_st* current;
void enrol(int kind) { enrolled = enrolled * 10 + kind; }
int basic_step() { return 2; }
int run_steps(const Step* steps, int count) { return steps[count - 1].run(); }
namespace defaults { int scale(int x, int by) { return x * by; } }
"""
_ENROL = "extern int enrolled; void enrol(int);\n"
_STARTS = "may run code when the program starts"
_SLOW_SUM = "for (int i = 1; i < 4; i++) s += s * x + x / (s + i) + (s - i) / (x + i) * (s + 2 * x) / (3 + s * s);"
_TWO_WAYS = """
template <int N> __global__ void @_kernel(int* p) { *p = N; }
template <int N> int @(int* p) { if (p && N > 1) @_kernel<0><<<1, 1>>>(p); if (p) @_kernel<N><<<1, 1>>>(p); return N; }
"""
_LEFT_OUT = """
template <int N> __global__ void @_kernel(int* p) { *p = N; }
template <int N> int @_inner(int* p) { if (p) @_kernel<N><<<1, 1>>>(p); return N; }
template <int N> int @_outer(int* p) { return @_inner<N % 10>(p); }
"""
PAIRS = {
    "bounds by redeclaration": Pair(
        "'fill' in",
        "template <int N> __global__ void fill(int* p) { p[threadIdx.x] = N; }\n"
        "template <int N> void launch_fill(int* p) { fill<N><<<1, 256>>>(p); }",
        Code(
            "template <int N> __global__ __launch_bounds__(128) void fill(int* p);\ntemplate void launch_fill<1>(int*);"
        ),
        Code("template void launch_fill<2>(int*);"),
    ),
    "default argument": Pair(
        "'scale' in",
        "namespace defaults { int scale(int x, int by); inline int scale(long) { return -1; }\n"
        "template <class T> int twice(T x) { return defaults::scale(x); } }",
        Code("namespace defaults { int scale(int x, int by = 2); }", "defaults::scale(3)"),
        Code("", "defaults::twice(4)"),
    ),
    "empty namespace": Pair(
        "could see 'inner'",
        "namespace inner { inline int lanes(int) { return 64; } }\n"
        "inline int lanes(long) { return 32; }\nnamespace top {}",
        Code("namespace top { namespace inner {} }"),
        Code("namespace top { int count_lanes() { using namespace inner; return lanes(0); } }", "top::count_lanes()"),
    ),
    "opaque handle": Pair(
        "'plan_st' in",
        "typedef struct plan_st* plan_t; extern plan_t current;",
        Code("struct plan_st { int size; };"),
        Code("", "current ? current->size : 0"),
    ),
    "assembler label": Pair(
        "'lib_open' in",
        'extern "C" int lib_open(int flags) __asm__("lib_open_v2");',
        Code("int lib_open(int flags) { return flags + 1; }"),
        Code(),
    ),
    "visibility of an instantiation": Pair(
        "'visibility' in",
        "template <class T> struct Box { T n; __attribute__((noinline)) int next() { return ++n; } };",
        Code('template struct __attribute__((visibility("default"))) Box<int>;'),
        Code("int next_box() { static Box<int> box; return box.next(); }", "next_box()"),
        "-Xcompiler=-fvisibility=hidden",
    ),
    "hidden inline functions": Pair(
        "needs 'Crate'",
        "template <class T> struct Crate { T n; __attribute__((noinline)) int next() { return ++n; } };",
        Code("template struct Crate<int>;"),
        Code("int next_crate() { static Crate<int> crate; return crate.next(); }", "next_crate()"),
        "-Xcompiler=-fvisibility-inlines-hidden",
    ),
    "counting friend template": Pair(
        "friend 'is_set'",
        "template <int> struct Flag { template <class T> friend constexpr int is_set(Flag, T); };\n"
        "template <int N> struct Set { template <class T> friend constexpr int is_set(Flag<N>, T) { return 1; } };\n"
        "template <int N, int = is_set(Flag<N>{}, 0)> constexpr int read_flag(int) { return 1; }\n"
        "template <int N> constexpr int read_flag(long) { return 0; }",
        Code("", "sizeof(Set<1>)"),
        Code("", "read_flag<1>(0)"),
    ),
    "hash of a type's name": Pair(
        "an unnamed namespace in the headers",
        "template <class T> constexpr unsigned type_id() {\n"
        "  unsigned h = 0; for (char c : __PRETTY_FUNCTION__) h = h * 31 + c; return h; }\n"
        "namespace { struct State {}; }\n"
        "inline int is_first_id(unsigned id) { static auto first = id; return id == first; }",
        Code("constexpr unsigned first_id = type_id<State>();", "is_first_id(first_id)"),
        Code("constexpr unsigned second_id = type_id<State>();", "is_first_id(second_id)"),
    ),
    "instantiation in the header": Pair(
        "the headers instantiate",
        "template <int N> __attribute__((noinline)) int forced() { return N; }\ntemplate int forced<1>();",
        Code("", "forced<1>()"),
        Code(),
    ),
    "used inline function": Pair(
        "the attribute 'used'",
        "__attribute__((used, noinline)) inline int always_there() { return 1; }",
        Code("", "always_there()"),
        Code(),
    ),
    "a namespace in an inline namespace": Pair(
        FUSES,
        "namespace versioned { inline namespace v1 { namespace parts {} } }",
        Code("namespace versioned { namespace parts { int own_part() { return 1; } } }"),
        Code(),
    ),
    "C linkage from a prototype": Pair(
        FUSES,
        'namespace api { extern "C" int api_open(); }',
        Code("namespace api { int api_open() { return 1; } }"),
        Code(),
    ),
    "a member operator template": Pair(
        FUSES,
        "struct Plugin { static int run(); };\n"
        "template <class T> struct Holder { template <class P> int operator()(P) { return P::run(); } };",
        Code("template struct Holder<int>;"),
        Code("int use_holder() { return Holder<int>{}(Plugin{}); }"),
    ),
    "a flag that only a neighbour sets": Pair(
        "whose value may decide which calls are optimised away",
        "int optional_step();\nstatic bool tracing;\ninline int set(bool& flag) { return flag = true; }",
        Code("", "set(tracing)"),
        Code("", "tracing ? optional_step() : 2"),
        "-O2",
    ),
    "a flag before a function that is named like the runtime's": Pair(
        "whose value may decide which calls are optimised away",
        'extern "C" int stream_step();\nstatic bool streaming;\ninline int turn_on(bool& flag) { return flag = true; }',
        Code("", "turn_on(streaming)"),
        Code("", "streaming ? stream_step() : 2"),
        "-O2",
    ),
    "shared memory that one file only writes": Pair(
        "optimised for all its users",
        "static __shared__ float scratch[4096];",
        Code("__global__ void reads(float* p) { scratch[threadIdx.x] = *p; __syncthreads(); *p = scratch[1]; }"),
        Code("__global__ void writes(float* p) { scratch[threadIdx.x] = *p; }"),
    ),
    "weak default": Pair(FUSES, "__attribute__((weak)) int log_level() { return 3; }", Code("", "log_level()"), Code()),
    "weak reference": Pair(
        "only weakly",
        'extern "C" int profiler_mark(int);\nstatic int maybe_mark(int) __attribute__((weakref("profiler_mark")));',
        Code("int mark_it() { return profiler_mark(1); }"),
        Code("", "maybe_mark ? maybe_mark(2) : -2"),
    ),
    "statics that pull a symbol in": Pair(
        FUSES,
        "int basic_step(); void enrol(int);\nstatic int (*volatile pulled)() = basic_step;\n"
        "static __attribute__((noinline)) int enrol_late() { if (!pulled) enrol(1); return 1; }",
        Code("", "enrol_late()"),
        Code(),
    ),
    "table of functions": Pair(
        "may hold entries of several files",
        "struct Step { const char* name; int (*run)(); };\n"
        "int optional_step(), basic_step(), run_steps(const Step* steps, int count);\n"
        '#define FOUR(f) {"w", f}, {"x", f}, {"y", f}, {"z", f}\n'
        "#define STEPS(f) {FOUR(f), FOUR(f), FOUR(f), FOUR(f), FOUR(f), FOUR(f)}",
        Code("int all_optional() { Step steps[] = STEPS(optional_step); return run_steps(steps, 24); }"),
        Code("int all_basic() { Step steps[] = STEPS(basic_step); return run_steps(steps, 24); }", "all_basic()"),
    ),
    "trace points": Pair(
        "the section trace_points",
        'template <int N> int trace() {\n  asm volatile(".pushsection trace_points, \\"a\\"\\n.byte %c0\\n.popsection"'
        ' : : "i"(N));\n  return N; }',
        Code("", "trace<1>()"),
        Code("", "trace<2>()"),
    ),
    "empty registrar": Pair(
        _STARTS,
        _ENROL + "template <int K> struct Kind { struct R { R() { enrol(K); } }; static inline R r;\n"
        "  static int get() { (void)&r; return enrolled; } };",
        Code("", "Kind<1>::get()"),
        Code("", "Kind<2>::get()"),
    ),
    "empty static registrar": Pair(
        _STARTS,
        _ENROL + "struct Enroller { Enroller(int k) { enrol(k); } };\ntemplate <int K> static Enroller enroller{K};",
        Code("", "((void)&enroller<3>, enrolled)"),
        Code("", "enrolled"),
    ),
    "registrar for a local type": Pair(
        _STARTS,
        _ENROL + "template <class T> struct Local { struct R { R() { enrol(sizeof(T)); } }; static inline R r; };",
        Code("int enrol_local() { struct Mine { char c[4]; }; (void)&Local<Mine>::r; return 0; }"),
        Code("", "enrolled"),
    ),
    "contraction on the host": Pair(
        "floating-point arithmetic",
        f"extern volatile float input;\nstatic float decay(float x) {{ float s = 1; {_SLOW_SUM * 4} return s * x; }}",
        Code("", "int((decay(input) - 1.5f) * 1e3f) % 1000"),
        Code("", "int((decay(input) - 1.25f) * 1e3f) % 1000"),
        f"-O2 {WITH_FMA}",
    ),
    "folded cube root": Pair(
        "calls 'cbrt",
        "#include <cmath>\n#include <cstring>\nstatic int last_bits(double x) { long sum = 0, bits; double r;\n"
        + "".join(f"  r = std::cbrt(x + {n}); std::memcpy(&bits, &r, 8); sum += bits % 1000;\n" for n in range(24))
        + "  return sum; }",
        Code("", "last_bits(0.3)"),
        Code("", "last_bits(27.7)"),
        "-O2",
    ),
    "a literal's logarithm": Pair(
        FUSES,
        "#include <cmath>\ntemplate <int N> int scaled_by_log() { return N * 1e6 * std::log2(std::exp(1.0)); }",
        Code("", "scaled_by_log<1>()"),
        Code("", "scaled_by_log<2>()"),
    ),
    "contraction on the device": Pair(
        "calls 'advance' on the device",
        "static __device__ __noinline__ float advance(float x, float rate, float dt) { return x + rate * dt; }",
        Code("__global__ void any_rate(float* p) { *p = advance(p[0], p[1], p[2]); }"),
        Code("__global__ void fixed_rate(float* p) { *p = advance(*p, 0.1f, 3.f); }"),
    ),
    "alignment by type": Pair(
        "uses the shared memory 'staged'",
        "struct alignas(128) Tile { float v[32]; };\ntemplate <class T> __global__ void stage(T* p) {\n"
        "  __shared__ int slot; extern __shared__ __align__(alignof(T)) unsigned char staged[];\n"
        "  slot = threadIdx.y; ((T*)staged)[threadIdx.x] = *p; __syncthreads(); *p = ((T*)staged)[slot]; }",
        Code("template __global__ void stage<float>(float*);"),
        Code("template __global__ void stage<Tile>(Tile*);"),
    ),
    "the header's launcher": Pair(
        FUSES,
        "template <class T> __global__ void clear(T* p) { *p = 0; }\n"
        "inline void zero(float* p) { clear<<<1, 1>>>(p); }",
        Code("void run_zero(float* p) { zero(p); }"),
        Code(),
        says_if_large="that the headers name",
    ),
    "the header's kernel behind templates": Pair(
        FUSES,
        _LEFT_OUT.replace("@", "deep") + "inline int never_called(int* p) { return deep_outer<7>(p); }",
        Code("template int deep_outer<1>(int*);"),
        Code("template int deep_outer<2>(int*);"),
        says_if_large="no code uses an instance of 'deep_kernel'",
    ),
    "a kernel in dead code": Pair(
        FUSES,
        _TWO_WAYS.replace("@", "dead"),
        Code("template int dead<1>(int*);"),
        Code("template int dead<-1>(int*);"),
        says_if_large="no code uses an instance of 'dead_kernel'",
    ),
    "dead code beside a launch": Pair(
        FUSES,
        _TWO_WAYS.replace("@", "mixed"),
        Code("template int mixed<2>(int*);"),
        Code("template int mixed<1>(int*);"),
        says_if_large=None,
    ),
    "extern template": Pair(
        FUSES,
        _LEFT_OUT.replace("@", "left"),
        Code("extern template int left_inner<1>(int*);\ntemplate int left_outer<1>(int*);"),
        Code("extern template int left_inner<2>(int*);\ntemplate int left_outer<2>(int*);"),
    ),
    "a neighbour's extern template": Pair(
        "is not fused",
        _LEFT_OUT.replace("@", "taken"),
        Code("extern template int taken_inner<1>(int*);\ntemplate int taken_outer<1>(int*);"),
        Code("", "taken_outer<11>(nullptr)"),
        says_if_large="that a neighbour declares extern",
    ),
    "depth of instantiation": Pair(
        "does not compile by itself",
        "template <int N> struct Sum { static const int value = N + Sum<N - 1>::value; };\n"
        "template <> struct Sum<0> { static const int value = 0; };",
        Code("", "Sum<150>::value"),
        Code("", "Sum<300>::value"),
        says_if_large=None,
    ),
    "a suppression that lasts": Pair(
        "nothing is fused under -Werror",
        "",
        Code("#pragma nv_diag_suppress 186\nint quiet(unsigned n) { return n >= 0; }"),
        Code("int loud(unsigned n) { return n < 0; }"),
        "-Werror=all-warnings",
    ),
    "a function that one file leaves unused": Pair(
        "nothing is fused under -Werror",
        "static int rarely() { return 1; }",
        Code("", "rarely()"),
        Code(),
        "-Xcompiler=-Werror=unused-function",
    ),
    "an unused name in a later file": Pair(
        "nothing is fused under -diag-error",
        "",
        Code(),
        Code("static constexpr int spare = 1;"),
        "-diag-error=177",
    ),
}


def source(name, parts):
    """It defines the function `name`, which adds up their values."""
    value = " + ".join(f"({part.value}) * {7**n}" for n, part in enumerate(parts)) or "0"
    function = f'extern "C" __attribute__((visibility("default"))) int {name}() {{ return {value}; }}\n'
    return "\n".join(['#include "common.h"', *(part.declarations for part in parts), function])


_OF_THE_RUNTIME = re.compile(r"_ZN?K?S[tas]|_Zd|_Zn|__cxa|_Unwind|__gxx|mem|_GLOBAL_OFFSET|__dso|DW\.ref")
_IN_PTX = re.compile(
    r"\.entry \w+|\.extern \.shared[^;]*|\.shared \.align \d+|\.maxntid.*|\b(?:fma|add|mul)[.a-z]*\.f32"
)
_CALL = """
import ctypes, sys
for library, *names in map(str.split, sys.argv[1:]):
    try:
        loaded = ctypes.CDLL(library)
        print([loaded[name]() for name in names * 2])
    except OSError as error:
        print("it lacks", str(error).split()[-1])
"""


def outside(path):
    """What other objects can see of it. Which inline functions it has is the compiler's choice."""
    rows = (line.split() for line in subprocess.check_output(["readelf", "-sW", path], text=True).splitlines())
    groups = subprocess.check_output(["readelf", "-gW", path], text=True)
    inline = set(re.findall(r"^ +\[ *(\d+)\] ", groups, re.MULTILINE))
    symbols, of_inline = set(), {}
    for _, _, _, _, binding, visibility, section, name in (row for row in rows if len(row) == 8):
        name = without_file_ids(re.sub(r"^_Z\d+(?=__device_stub_)", "_Z", name))
        name = re.sub(r"_[0-9a-f]{8}_\d+_\w+", "", name)
        if binding != "LOCAL" and not _OF_THE_RUNTIME.match(name):
            if section in inline:
                of_inline[name] = visibility
            else:
                symbols.add((name, binding, visibility, section == "UND"))
    return symbols, of_inline


def contents(path):
    """Its symbols, its sections that have names of their own, and what its uncompressed PTX computes with."""
    sections = ObjectFile(path.read_bytes()).sections
    named = {(each.name, each.data) for each in sections if each.name[:1] not in ("", ".", "_")}
    found = _IN_PTX.findall(path.read_bytes().decode("latin-1"))
    in_ptx = Counter(re.sub(r"_[0-9a-f]{8}_\d+_\w+", "", without_file_ids(each)) for each in found)
    return outside(path)[0] | named | set(in_ptx.items())


def visibilities_in_both(plain, ours):
    theirs, own = outside(plain)[1], outside(ours)[1]
    return [{name: side[name] for name in theirs.keys() & own.keys()} for side in (theirs, own)]


def results(project, folder, names, runtime):
    """What the functions return when each object is linked alone, and when all are linked together."""
    libraries = {f"{folder}/{name}.so": [name] for name in names} | {f"{folder}/all.so": list(names)}
    for library, own in libraries.items():
        objects = (f"{folder}/{name}.o" for name in own)
        project.run("g++", "-shared", "-Wl,-Bsymbolic", *objects, "rest.o", *runtime, "-o", library)
    return project.python("-IS", "-c", _CALL, *(f"./{path} {' '.join(own)}" for path, own in libraries.items()))


def build_and_compare(project, cuda, names, flags, *variables):
    """Build these files plainly and under `run`, and assert that nothing differs. Returns what the run said."""
    nvcc = f"{cuda}/bin/nvcc -arch=sm_80 -Xcompiler=-fPIC -Xfatbin=-compress=false {flags}"
    graph = f"rule cu\n  command = {nvcc} -c $in -o $out\n" + "".join(f"build {n}.o: cu ../{n}.cu\n" for n in names)
    made = {}
    for folder in ("plain", "ours"):
        project.write({f"{folder}/build.ninja": graph})
        for path in project.root.glob(f"{folder}/*.o"):
            path.unlink()
        run = (
            []
            if folder == "plain"
            else [sys.executable, "-m", "kernelkiln", "run", "fuse=4", "jobs=1", *variables, "--"]
        )
        said = project.start(*run, "ninja", "-C", folder, "-k0", "-j1" if folder == "plain" else "-j4").communicate()[0]
        made[folder] = [name for name in names if (project.root / folder / f"{name}.o").exists()]
    assert made["ours"] == made["plain"] and "Traceback" not in said, said
    for name in made["plain"]:
        plain, ours = (project.root / folder / f"{name}.o" for folder in made)
        assert not (differing := contents(ours) ^ contents(plain)), f"{name}: {differing}\n{said}"
        theirs, own = visibilities_in_both(plain, ours)
        assert own == theirs, f"{name}: {own} != {theirs}\n{said}"
    if made["plain"] and "-rdc" not in flags:
        if not (project.root / "rest.o").exists():
            project.write({"rest.cpp": REST}).run("g++", "-fPIC", "-c", "rest.cpp")
        runtime = [f"-L{cuda}/lib64", "-lcudart_static", "-ldl", "-lrt", "-lpthread"]
        theirs, own = (results(project, folder, made["plain"], runtime) for folder in made)
        assert own == theirs, f"{own} != {theirs}\n{said}"
    return said
