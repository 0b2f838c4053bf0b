"""Host arithmetic whose results depend on what the compiler inlines, and so on a member's neighbours.

A compiler may contract a multiply and an add into one rounding, or regroup sums under fast math. It also rounds a
function such as `sin` exactly where it knows the argument, and the C library does not.
"""

import re
from collections.abc import Iterable

_INEXACT = "a?(?:sin|cos|tan)h?|atan2|sincos|exp(?:2|10|m1)?|log(?:2|10|1p)?|pow|cbrt|hypot|erfc?|[lt]gamma|[jy][01n]"
# Those of complex numbers have a `c` before them. The compiler's own library multiplies and divides those.
INEXACT_FUNCTION = re.compile(
    rf"(?:__)?(?:c?(?:{_INEXACT})|cabs|carg|csqrt)(?:[flq]|f\d+x?)?(?:_r)?(?:_finite)?|__(?:mul|div).c3|__powi.f2"
)
_LOOSE_FLAG = re.compile(
    r"-Ofast|-mfpmath=(?!sse$).*|-mrecip.*|-mlow-precision.*|-fno-signed-zeros"
    r"|-f(?:fast-math|unsafe-math-optimizations|associative-math|reciprocal-math|finite-math-only)"
)
# Patterns that start with plain text are searched for much faster.
_LOOSE_CODE = (
    re.compile(r"#pragma +(?:GCC +(?:target|optimize)|clang +(?:fp|attribute)|float_control|STDC|omp.* simd)"),
    re.compile(r'target(?:_clones)?(?:__)? *\( *"'),
    re.compile(r'optimize(?:__)? *\( *["\d]'),
)
_CONTRACTED = re.compile(r"^\s+v?fn?m(?:add|sub)", re.MULTILINE)
_ARITHMETIC = re.compile(
    r"^\s+(?:v?(?:add|sub|mul|div)[sp][sdh]\b|v?fn?m(?:add|sub|ul|l[as])|f(?:add|sub|div))", re.MULTILINE
)


def is_loose(host_words: Iterable[str], trial_assembly: str, texts: Iterable[str]) -> bool:
    """Whether plain arithmetic is affected too. The trial is that of `a * b + c`, and `texts` are the unit's."""
    by_flag = any(map(_LOOSE_FLAG.fullmatch, host_words))
    by_code = (pattern.search(text) for text in texts for pattern in _LOOSE_CODE)
    return by_flag or bool(_CONTRACTED.search(trial_assembly)) or any(by_code)


def has_arithmetic(assembly: str) -> bool:
    """On floating-point numbers, for x86-64 or aarch64."""
    return bool(_ARITHMETIC.search(assembly))
