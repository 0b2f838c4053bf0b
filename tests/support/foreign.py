"""Small trees that other tools build."""

import ast
import subprocess
import sys

HEADER = """\
#pragma once
#ifndef BASE
#define BASE 0
#endif
template <int N> __global__ void fill_kernel(int* out) { *out = N + BASE; }
template <int N> int fill(int* out) { if (out) fill_kernel<N><<<1, 1>>>(out); return N + BASE; }
"""
CMAKE_START = """\
cmake_minimum_required(VERSION 3.24)
project(tree LANGUAGES CXX CUDA)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
"""
LIBRARY = "file(GLOB files CONFIGURE_DEPENDS src/*.cu)\nadd_library(tree SHARED ${files})\n"


def source(name, value, more=""):
    return f'#include "fill.cuh"\n{more}\nextern "C" int {name}() {{ return fill<{value}>(0); }}\n'


def cuda_files(count=4):
    return {"src/fill.cuh": HEADER, **{f"src/k{n}.cu": source(f"k{n}", n) for n in range(1, count + 1)}}


def returned(library, *names):
    """What each function returns, in a new process: the libraries of one share their inline functions' statics."""
    code = "import ctypes, sys; l = ctypes.CDLL(sys.argv[1])\n"
    code += "print([l[name]() if hasattr(l, name) else None for name in sys.argv[2:]], file=sys.stderr)"
    printed = subprocess.run([sys.executable, "-IS", "-c", code, library, *names], capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    return ast.literal_eval(printed.stderr)
