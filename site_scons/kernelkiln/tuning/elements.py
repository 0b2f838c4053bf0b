"""Tensors' elements on the host, by DLPack code and width. Types that NumPy lacks are kept as their bits."""

import functools
from typing import Any

import numpy
from numpy.typing import NDArray

Array = NDArray[Any]
Element = tuple[int, int]
_NUMPY_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_BFLOAT16 = (4, 16)
_MANTISSA_BITS_OF_FP8 = {(10, 8): 3, (12, 8): 2}
_MAX_ERRORS = {(2, 16): 4e-3, (2, 32): 1e-3, (2, 64): 1e-9, (5, 64): 1e-3, (5, 128): 1e-9, _BFLOAT16: 3e-2}


def max_error(element: Element) -> float:
    """As a share of the largest element. Whole numbers must be equal."""
    return 0.25 if element in _MANTISSA_BITS_OF_FP8 else _MAX_ERRORS.get(element, 0)


def storage_type(element: Element) -> numpy.dtype[Any]:
    return numpy.dtype(f"{_NUMPY_KINDS.get(element[0], 'u')}{element[1] // 8}")


@functools.cache
def _fp8_values(mantissa_bits: int) -> Array:
    """What each of the 256 codes stands for."""
    codes = numpy.arange(128)
    exponents, fractions = codes >> mantissa_bits, codes % 2**mantissa_bits / 2**mantissa_bits
    bias = 2 ** (6 - mantissa_bits) - 1
    sizes = numpy.where(exponents > 0, 1 + fractions, 2 * fractions) * 2.0 ** (exponents - bias)
    sizes[127 if mantissa_bits == 3 else 124 :] = numpy.nan
    return numpy.concatenate([sizes, -sizes]).astype("float32")


def encode(values: Array, element: Element) -> Array:
    """The elements as the GPU is to get them: a new array in row-major order, however `values` lies in memory."""
    return numpy.array(_codes(values, element), storage_type(element), order="C")


def _codes(values: Array, element: Element) -> Array:
    if element == _BFLOAT16:
        return numpy.asarray((values.astype("float32").view("uint32") + 0x8000) >> 16)
    if element in _MANTISSA_BITS_OF_FP8:
        sizes = _fp8_values(_MANTISSA_BITS_OF_FP8[element])[:128]
        sizes = sizes[~numpy.isnan(sizes)]
        codes: Array = numpy.searchsorted((sizes[1:] + sizes[:-1]) / 2, numpy.abs(values)) + 128 * (values < 0)
        return codes
    return values


def decode(stored: Array, element: Element) -> Array:
    """Floats of 16 bits or fewer become float32."""
    if element == _BFLOAT16:
        return numpy.asarray(stored.astype("uint32") << 16).view("float32")
    if element in _MANTISSA_BITS_OF_FP8:
        decoded: Array = _fp8_values(_MANTISSA_BITS_OF_FP8[element])[stored]
        return decoded
    return stored.astype("float32") if stored.dtype == "float16" else stored


def random(chance: numpy.random.Generator, shape: tuple[int, ...], element: Element) -> Array:
    """Floats lie between -1 and 1. Whole numbers are 0 or 1, which most kernels can take as an index or a mask."""
    if max_error(element):
        return encode(chance.random(shape, "float32") * 2 - 1, element)
    return encode(chance.integers(0, 2, shape, "uint8"), element)


def error_share(result: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest expected element. Infinite where only one is not finite."""
    kind = numpy.result_type(result.dtype, expected.dtype, "float32")
    result, expected = result.astype(kind, copy=False), expected.astype(kind, copy=False)
    finite = numpy.isfinite(expected)
    if not finite.all():
        if not numpy.array_equal(result[~finite], expected[~finite], equal_nan=True):
            return numpy.inf
        result, expected = result[finite], expected[finite]
    share = numpy.abs(result - expected).max(initial=0) / max(numpy.abs(expected).max(initial=0), 1e-30)
    return float(numpy.nan_to_num(share, nan=numpy.inf))
