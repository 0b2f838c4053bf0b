"""How a launcher's parameters are passed from C and Python, and the DLPack types of their elements."""

import sys
from dataclasses import dataclass

from kernelkiln.frontends.manifest.params import Param

_INT, _UINT, _FLOAT, _BFLOAT, _COMPLEX, _BOOL, _E4M3, _E5M2 = 0, 1, 2, 4, 5, 6, 10, 12
ANY_CODE = -1


def _each(names: str, code: int, bits: int) -> dict[str, tuple[int, int]]:
    return dict.fromkeys(names.split(","), (code, bits))


# Types that plain C has, with their DLPack code and width.
_STANDARD = {
    **_each("char", ANY_CODE, 8),
    **_each("signed char,int8_t", _INT, 8),
    **_each("short,short int,int16_t", _INT, 16),
    **_each("int,signed,signed int,int32_t", _INT, 32),
    **_each("long,long int,long long,long long int,int64_t,ptrdiff_t,intptr_t", _INT, 64),
    **_each("unsigned char,uint8_t", _UINT, 8),
    **_each("unsigned short,unsigned short int,uint16_t", _UINT, 16),
    **_each("unsigned,unsigned int,uint32_t", _UINT, 32),
    **_each("unsigned long,unsigned long int,unsigned long long,uint64_t,size_t,uintptr_t", _UINT, 64),
    **_each("float", _FLOAT, 32),
    **_each("double", _FLOAT, 64),
    **_each("bool", _BOOL, 8),
}
_VECTOR_ELEMENTS = {
    **{name: (_INT, bits) for name, bits in {"char": 8, "short": 16, "int": 32, "long": 64, "longlong": 64}.items()},
    **{
        f"u{name}": (_UINT, bits)
        for name, bits in {"char": 8, "short": 16, "int": 32, "long": 64, "longlong": 64}.items()
    },
    "float": (_FLOAT, 32),
    "double": (_FLOAT, 64),
}
_ELEMENTS = {
    **_STANDARD,
    **_each("half,__half,cutlass::half_t,cute::half_t,at::Half,c10::Half", _FLOAT, 16),
    **_each("nv_bfloat16,__nv_bfloat16,cutlass::bfloat16_t,cute::bfloat16_t,at::BFloat16,c10::BFloat16", _BFLOAT, 16),
    **_each("__nv_fp8_e4m3,cutlass::float_e4m3_t,c10::Float8_e4m3fn", _E4M3, 8),
    **_each("__nv_fp8_e5m2,cutlass::float_e5m2_t,c10::Float8_e5m2", _E5M2, 8),
    **_each("cuComplex,cuFloatComplex", _COMPLEX, 64),
    **_each("cuDoubleComplex,complex<double>,cuda::complex<double>,c10::complex<double>", _COMPLEX, 128),
    **_each("complex<float>,cuda::complex<float>,c10::complex<float>", _COMPLEX, 64),
    **_each("cutlass::tfloat32_t", _FLOAT, 32),
    **_each("__nv_fp8_e8m0,cutlass::float_ue8m0_t,__nv_fp8_storage_t,byte", ANY_CODE, 8),
    **_each("__nv_fp4x2_e2m1,__nv_fp4_e2m1,cutlass::float_e2m1_t,cutlass::int4b_t,cutlass::uint4b_t", ANY_CODE, 8),
    # A vector type takes a tensor of its elements.
    **_each("half2,__half2", _FLOAT, 16),
    **_each("nv_bfloat162,__nv_bfloat162", _BFLOAT, 16),
    **_each("__nv_fp8x2_e4m3,__nv_fp8x4_e4m3", _E4M3, 8),
    **_each("__nv_fp8x2_e5m2,__nv_fp8x4_e5m2", _E5M2, 8),
    **{f"{name}{lanes}": element for name, element in _VECTOR_ELEMENTS.items() for lanes in (1, 2, 3, 4)},
}
_SHORT_NAMES = {
    **_each("fp16,f16,float16", _FLOAT, 16),
    **_each("bf16,bfloat16", _BFLOAT, 16),
    **_each("fp32,f32,float32", _FLOAT, 32),
    **_each("fp64,f64,float64", _FLOAT, 64),
    **_each("e4m3,float8_e4m3fn", _E4M3, 8),
    **_each("e5m2,float8_e5m2", _E5M2, 8),
    **{f"int{bits}": (_INT, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (_UINT, bits) for bits in (8, 16, 32, 64)},
}


def element_named(name: str) -> tuple[int, int] | None:
    """The DLPack code and width for a C++ type, or a short name such as fp16."""
    return _SHORT_NAMES.get(name.lower()) or _ELEMENTS.get(name.replace("std::", ""))


def framework_name(element: tuple[int, int]) -> str:
    """What PyTorch and NumPy call a type. "" if the manifest leaves the type open."""
    code, bits = element
    sized = {_INT: "int", _UINT: "uint", _FLOAT: "float", _BFLOAT: "bfloat", _COMPLEX: "complex"}
    others = {_BOOL: "bool", _E4M3: "float8_e4m3fn", _E5M2: "float8_e5m2"}
    return f"{sized[code]}{bits}" if code in sized else others.get(code, "")


@dataclass(frozen=True)
class Passing:
    """How one parameter is passed. `kind` is pointer, integer, real or stream."""

    param: Param
    c_type: str
    kind: str
    code: int = ANY_CODE
    bits: int = 0

    @property
    def bounds(self) -> tuple[int, int]:
        if self.code == _BOOL:
            return 0, 1
        if self.code == _UINT:
            return 0, min(2**self.bits, 2**63) - 1
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    @property
    def is_uint64(self) -> bool:
        return (self.kind, self.code, self.bits) == ("integer", _UINT, 64)

    def holds(self, number: float) -> bool:
        """Whether a caller can pass it. Infinities and NaN are floats too."""
        if self.kind == "real":
            return isinstance(number, float) or abs(number) <= sys.float_info.max
        low, high = self.bounds
        return low <= number <= (2**64 - 1 if self.is_uint64 else high)

    @property
    def python_type(self) -> str:
        return {"pointer": "Tensor | None", "real": "float"}.get(self.kind, "bool" if self.code == _BOOL else "int")


def passing_of(param: Param) -> Passing | None:
    if param.is_stream:
        return Passing(param, "struct CUstream_st*", "stream")
    if param.pointers:
        pointee = param.base if param.base in _STANDARD and param.pointers == 1 else "void"
        element = _ELEMENTS.get(param.base, (ANY_CODE, 0)) if param.pointers == 1 else (ANY_CODE, 64)
        return Passing(param, f"const {pointee}*" if param.const else f"{pointee}*", "pointer", *element)
    if param.base in _STANDARD:
        code, bits = _STANDARD[param.base]
        return Passing(param, param.base, "real" if code == _FLOAT else "integer", code, bits)
    return None
