"""A project of operators whose launchers are host code, so that their gradients can be checked without a GPU."""

from support.projects import REPOSITORY

HEADER = """
    #pragma once
    #include <complex>
    inline int copy(const std::complex<double>* x, std::complex<double>* y, int n) {
      for (int i = 0; i < n; ++i) y[i] = x[i];
      return 0;
    }
    inline int gemm(const double* a, const double* b, double* d, int m, int n, int k) {
      if (k % 8) return 1;
      for (int i = 0; i < m * n; ++i) {
        d[i] = 0;
        for (int j = 0; j < k; ++j) d[i] += a[i / n * k + j] * b[i % n * k + j];
      }
      return 0;
    }
    template <bool Negate>
    int scale(const double* x, double* y, const double* bias, int n, double factor) {
      for (int i = 0; i < n; ++i) y[i] = x[i] * (Negate ? -factor : factor) + (bias ? bias[i] : 0);
      return 0;
    }
    inline int clamp(const double* x, double* y, int n, double low, double high, unsigned long long seed, bool on) {
      for (int i = 0; i < n; ++i) y[i] = x[i] < low ? low : x[i] > high ? high : x[i];
      return seed == ~0ull && on ? 0 : 1;
    }
    // Each pair's sum and difference go into columns, and `counts` gains how many of each are positive.
    inline int pairs(double* out, int* counts, const double* x, int n, long column) {
      for (int i = 0; i < n; ++i) {
        counts[0] += (out[i] = x[2 * i] + x[2 * i + 1]) > 0;
        counts[1] += (out[column + i] = x[2 * i] - x[2 * i + 1]) > 0;
      }
      return 0;
    }
    inline int add_to(double* total, const double* x, int n) {
      for (int i = 0; i < n; ++i) total[i] += x[i];
      return 0;
    }
"""
_START = 'headers = ["../all.h"]\n'
FILES = {
    "kernels/all.h": HEADER,
    "kernels/gemm/backward.py": (REPOSITORY / "kernels/gemm/backward.py").read_text(),
    "kernels/gemm/kernel.toml": _START
    + """
        params = ["const double* a", "const double* b", "double* d", "int m", "int n", "int k"]
        call = "gemm"
        operator.backward = "backward.py"
        operator.tensors.a = { shape = ["m", "k"] }
        operator.tensors.b = { shape = ["n", "k"] }
        operator.tensors.d = { shape = ["m", "n"], written = true }
    """,
    "kernels/scale/kernel.toml": _START
    + """
        params = ["const double* x", "double* y", "const double* bias", "int n", "double factor"]
        call = "scale<{{ sign == 'minus' }}>"
        axes.sign = ["plus", "minus"]
        operator.defaults = { sign = "plus", factor = 2 }
        operator.backward = { x = "scale(grad_y, None)" }
        operator.tensors.x = { shape = ["n"] }
        operator.tensors.y = { shape = ["n"], written = true }
        operator.tensors.bias = { shape = ["n"], optional = true }
    """,
    "kernels/clamp/kernel.toml": _START
    + """
        params = ["const double* x", "double* y", "int n", "double low", "double high", "unsigned long long seed",
                  "bool on"]
        call = "clamp"
        operator.defaults = { low = -inf, high = inf, seed = 18446744073709551615, on = 1 }
        operator.tensors.x = { shape = ["n"] }
        operator.tensors.y = { shape = ["n"], written = true }
    """,
    "kernels/pairs/kernel.toml": _START
    + """
        params = ["double* out", "int* counts", "const double* x", "int n", "long column"]
        call = "pairs"
        operator.tensors.out = { shape = ["n", 2], strides = [1, "column"], written = true }
        operator.tensors.counts = { shape = [2], written = true, zeroed = true }
        operator.tensors.x = { shape = ["2*n"] }
    """,
    "kernels/copy/kernel.toml": _START
    + """
        params = ["const std::complex<double>* x", "std::complex<double>* y", "int n"]
        call = "copy"
        operator.tensors.x = { shape = ["n"] }
        operator.tensors.y = { shape = ["n"], written = true }
    """,
    "kernels/add_to/kernel.toml": _START
    + """
        params = ["double* total", "const double* x", "int n"]
        call = "add_to"
        operator.tensors.total = { shape = ["n"], written = true, read = true }
        operator.tensors.x = { shape = ["n"] }
    """,
}
