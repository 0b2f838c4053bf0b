"""A family's parameters and axes as C and Python see them, without the family's own headers."""

from dataclasses import dataclass

from kernelkiln.frontends.manifest.axes import Value
from kernelkiln.frontends.manifest.expressions import as_cxx
from kernelkiln.frontends.manifest.family import Family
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
_ELEMENTS = {
    **_STANDARD,
    **_each("half,__half,cutlass::half_t,cute::half_t,at::Half,c10::Half", _FLOAT, 16),
    **_each("nv_bfloat16,__nv_bfloat16,cutlass::bfloat16_t,cute::bfloat16_t,at::BFloat16,c10::BFloat16", _BFLOAT, 16),
    **_each("__nv_fp8_e4m3,cutlass::float_e4m3_t,c10::Float8_e4m3fn", _E4M3, 8),
    **_each("__nv_fp8_e5m2,cutlass::float_e5m2_t,c10::Float8_e5m2", _E5M2, 8),
    **_each("cuComplex,cuFloatComplex", _COMPLEX, 64),
    **_each("cuDoubleComplex", _COMPLEX, 128),
}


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
    def python_type(self) -> str:
        return {"pointer": "Tensor | None", "real": "float"}.get(self.kind, "bool" if self.code == _BOOL else "int")


def _passing(param: Param) -> Passing | None:
    if param.is_stream:
        return Passing(param, "struct CUstream_st*", "stream")
    if param.pointers:
        pointee = param.base if param.base in _STANDARD and param.pointers == 1 else "void"
        element = _ELEMENTS.get(param.base, (ANY_CODE, 0)) if param.pointers == 1 else (ANY_CODE, 0)
        return Passing(param, f"{'const ' * param.const}{pointee}*", "pointer", *element)
    if param.base in _STANDARD:
        code, bits = _STANDARD[param.base]
        return Passing(param, param.base, "real" if code == _FLOAT else "integer", code, bits)
    return None


def passings(family: Family) -> list[Passing] | None:
    """None if a parameter is a type of the family's own, passed by value."""
    found = [passing for param in family.params if (passing := _passing(param))]
    return found if len(found) == len(family.params) else None


def c_parameters(family: Family) -> str | None:
    found = passings(family)
    return None if found is None else ", ".join(f"{p.c_type} {p.param.name}" for p in found) or "void"


@dataclass(frozen=True)
class Axis:
    """The first `in_product` values span the product."""

    name: str
    values: tuple[Value, ...]
    in_product: int

    @property
    def c_type(self) -> str:
        kinds = {type(value.label) for value in self.values}
        return "bool" if kinds == {bool} else "long long" if kinds == {int} else "const char*"


def axes(family: Family) -> list[Axis]:
    space, found = family.space, []
    for index, name in enumerate(space.axes):
        spanning = space.product[index] if space.product else ()
        values = {as_cxx(value.label): value for value in (*spanning, *(point[index] for point in space.singles))}
        found.append(Axis(name, tuple(values.values()), len(spanning)))
    return found
