"""Kernels whose meaning could change if they were compiled apart, and a program that runs them all."""

from typing import NamedTuple

HEADER = """\
#pragma once
#include <cassert>
#include <cstdio>
#include <utility>
__device__ int visible = 3;
static __device__ int hidden;
__constant__ int table[4] = {2, 3, 5, 7};
static __device__ const int primes[4] = {11, 13, 17, 19};
__managed__ int managed = 1;
template <int N> __device__ int per_number = N;
inline __device__ int next() { static int count; return ++count; }
inline __device__ int remember(int* p) {
  static int held[2] = {1, 2};
  if (p) held[1] = *p;
  return held[threadIdx.x] + held[1];
}
template <int N> __device__ int& slot() { static int held; return held; }
inline __device__ int& in_lambda() { return *[] { static int held; return &held; }(); }
static __device__ __noinline__ float apart(float x, float scale) { return x * scale + 1.5f; }
static __device__ __noinline__ int says(int n) { return printf("says %d\\n", n); }
static __device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
static __device__ int twice(int n) { return 2 * n; }
static __device__ int thrice(int n) { return 3 * n; }
__device__ int (*chosen)(int) = twice;
struct Shape { virtual __device__ int sides() const { return 0; } };
struct Square : Shape { __device__ int sides() const override { return 4; } };
__device__ Shape* shape;
inline __device__ int staged(int n) { __shared__ int stage[8]; stage[n & 7] = n; __syncthreads(); return stage[n & 7]; }
inline __device__ const char* word(int n) { const char* words[] = {"zero", "one", "two"}; return words[n % 3]; }
static __device__ int scaled(int n) { return n * SCALE; }
"""
# Each changes `x`. `@` is a number that edits change, and `N` the instance's.
STATEMENTS = {
    "arithmetic": "x = x * @ + N;",
    "visible variable": "x += visible; visible += @;",
    "variable that is only written": "hidden = x + @;",
    "variable that is only read": "x += hidden;",
    "constant memory": "x += table[x & 3];",
    "constant array": "x += primes[x & 3];",
    "managed variable": "x += managed++;",
    "variable template": "x += per_number<N % 2>++;",
    "own static": "static int calls; x += ++calls;",
    "string": 'printf("kernel %d of @\\n", N);',
    "equal strings": 'printf("the same\\n"); x += word(x & 127)[1];',
    "assertion": "assert(x != -@);",
    "local array": "int local[6] = {@, 1, 4, 1, 5, 9}; x += local[(x & 127) % 6];",
    "libdevice": "x += int(100 * sin(double(x)));",
    "function that is not inlined": "x += says(x);",
    "recursion": "x += fibonacci(x & 7);",
    "taken address": "chosen = x & 1 ? twice : thrice;",
    "call through a pointer": "x = chosen(x & 255);",
    "virtual table": "shape = new Square;",
    "virtual call": "x += shape ? shape->sides() : -1;",
    "shared memory of a function": "x += staged(x);",
    "own shared memory": "__shared__ int own[4]; own[x & 3] = @; __syncthreads(); x += own[x & 3];",
    "dynamic shared memory": "extern __shared__ int more[]; more[x & 3] = x; __syncthreads(); x += more[x & 3];",
    "line": "x += __LINE__;",
    "name": "x += sizeof __PRETTY_FUNCTION__ + __func__[1];",
    "static function": "x = scaled(x & 255);",
    "unused variable": "int unused_@;",
    "unrolled loop": "\n#pragma unroll\nfor (int i = 0; i < 3; ++i) x += out[i + 1] * @;",
    "lambda": "x = [=](auto y) { return y + @; }(x);",
    "inline PTX": 'asm("{\\n.reg .b32 t;\\nadd.s32 t, %0, @;\\nmov.b32 %0, t;\\n}" : "+r"(x));',
    "device only": "\n#if __CUDA_ARCH__ >= 900\nx += @;\n#endif\n",
    "early return": "if (x == -@) return;",
    "pragma that lasts": "\n#pragma nv_diag_suppress 550\nx += 1;",
}
# Two kernels that have these may need the whole file.
DOUBTFUL = {
    "function's static": "x += next();",
    "written static array": "remember(out);",
    "read static array": "x += remember(nullptr);",
    "written static of a template": "slot<1>() = @;",
    "read static of a template": "x += slot<1>();",
    "written static of a lambda": "in_lambda() = @;",
    "read static of a lambda": "x += in_lambda();",
    "constant argument": "x += apart(x & 255, @.f);",
    "aligned shared memory": "extern __shared__ __align__(32 << N) char raw[]; raw[x & 3] = 1; x += raw[1] * 0;",
}
HEADS = (
    "__global__ void NAME(int* out)",
    "static __global__ __launch_bounds__(64) void NAME(int* __restrict__ out)",
    'extern "C" __global__ void NAME(int* out)',
)
MAIN = """
int main() {
  int *out, seen = 0;
  cudaMalloc(&out, 64), cudaMemset(out, 0, 64);
  for (int round = 0; round < 2; ++round) {
%s
  }
  cudaMemcpyFromSymbol(&seen, hidden, sizeof seen);
  return printf("%%d %%d %%s\\n", seen, managed, cudaGetErrorName(cudaDeviceSynchronize())) < 0;
}
"""
LAUNCH = '    %s<<<1, 1, 64>>>(out), cudaMemcpy(&seen, out, sizeof seen, cudaMemcpyDefault), printf("%%d\\n", seen);'


class Kernel(NamedTuple):
    """With `instances`, it is a template."""

    statements: tuple[str, ...]
    instances: int = 0
    head: str = HEADS[0]
    is_unnamed: bool = False
    separator: str = "\n  "

    def definition(self, name):
        head = f"template <int N> {HEADS[0]}" if self.instances else self.head
        first = "int x = *out;" if self.instances else "const int N = 1; int x = *out + N;"
        blocks = (f"{{ {statement} }}" for statement in self.statements)
        code = self.separator.join([f"{head.replace('NAME', name)} {{", first, *blocks, "*out = x & 0xffffff;", "}"])
        return f"namespace {{\n{code}\n}}\n" if self.is_unnamed and "extern" not in head else f"{code}\n"

    def uses(self, name):
        return [f"{name}<{n + 1}>" for n in range(self.instances)] or [name]


def program(kernels, start=""):
    named = {f"kernel_{number}": kernel for number, kernel in enumerate(kernels)}
    launches = "\n".join(LAUNCH % use for name, kernel in named.items() for use in kernel.uses(name))
    definitions = "".join(kernel.definition(name) for name, kernel in named.items())
    return f'{start}#include "state.cuh"\n{definitions}{MAIN % launches}'
