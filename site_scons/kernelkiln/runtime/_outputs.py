"""Allocating an operator's outputs on its inputs' device, in the framework that those come from."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ._lazy_bits import has_lazy_bits, resolved
from ._signature import Signature, is_tensor


def _empty_in_torch(like: Any, shape: Sequence[int], dtype: Any, output: Mapping[str, Any]) -> Any:
    torch = sys.modules["torch"]
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    if output["column_major"]:
        tensor = torch.empty_permuted(shape, tuple(range(len(shape))[::-1]), dtype=dtype, device=like.device)
    else:
        tensor = like.new_empty(shape, dtype=dtype)
    return tensor.zero_() if output["zeroed"] else tensor


def _empty_in_cupy(like: Any, shape: Sequence[int], dtype: Any, output: Mapping[str, Any]) -> Any:
    make = getattr(sys.modules["cupy"], "zeros" if output["zeroed"] else "empty")
    with like.device:
        return make(shape, dtype, "F" if output["column_major"] else "C")


def _empty_by_array_api(like: Any, shape: Sequence[int], dtype: Any, output: Mapping[str, Any]) -> Any:
    arrays = like.__array_namespace__()
    if isinstance(dtype, str) and not hasattr(arrays, dtype):
        raise TypeError(f"{output['name']} has elements of type {dtype}, which {arrays.__name__} lacks")
    dtype = getattr(arrays, dtype) if isinstance(dtype, str) else dtype
    make = arrays.zeros if output["zeroed"] else arrays.empty
    if not output["column_major"]:
        return make(tuple(shape), dtype=dtype, device=like.device)
    transposed = make(tuple(shape[::-1]), dtype=dtype, device=like.device)
    return arrays.permute_dims(transposed, tuple(range(len(shape))[::-1]))


def _in_layout(tensor: Any, layout: str) -> Any:
    """A PyTorch tensor, or a copy of it whose strides the launcher takes."""
    if not hasattr(tensor, "is_neg"):
        return tensor
    if has_lazy_bits(tensor):
        tensor = resolved(tensor)
    if layout == "dense" or (layout == "rows" and tensor.dim() and tensor.stride(-1) != 1):
        return tensor.contiguous()
    if layout == "columns" and tensor.dim() and tensor.stride(0) != 1:
        backwards = tuple(range(tensor.dim())[::-1])
        return tensor.permute(backwards).contiguous().permute(backwards)
    return tensor


class Framework(NamedTuple):
    """How to allocate in a framework. With `has_own_stream`, as in JAX, its work does not wait for our launches."""

    empty: Callable[[Any, Sequence[int], Any, Mapping[str, Any]], Any]
    has_own_stream: bool = False


_TORCH, _CUPY = Framework(_empty_in_torch), Framework(_empty_in_cupy)
_ARRAY_API = Framework(_empty_by_array_api, has_own_stream=True)


@functools.cache
def _framework_of(kind: type) -> Framework | None:
    """A framework that is not imported has made no tensor."""
    for module, name, framework in (("torch", "Tensor", _TORCH), ("cupy", "ndarray", _CUPY)):
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return framework
    return _ARRAY_API if hasattr(kind, "__array_namespace__") else None


class Outputs:
    """The tensors that the form `returning` allocates. `records` describe them, and `writing` is the other form."""

    def __init__(self, records: Sequence[Mapping[str, Any]], returning: Signature, writing: Signature) -> None:
        self._records, self._form = records, returning
        self._positions = {name: index for index, name in enumerate(returning.names)}
        self._places = [writing.names.index(record["name"]) for record in records]
        self._needed = [index for index in returning.tensors if not returning.arguments[index]["optional"]]
        self._layouts = [(i, returning.arguments[i]["layout"]) for i in returning.tensors if i not in returning.written]

    def framework_of(self, arguments: Sequence[Any]) -> Framework:
        """That of the first input. Like the other methods, it is given the arguments of the form that returns."""
        form = self._form
        for index in self._needed:
            if not is_tensor(arguments[index]):
                raise TypeError(f"{form.family}: {form.names[index]} must be a tensor")
        kind: type = type(arguments[self._needed[0]])
        if (framework := _framework_of(kind)) is None:
            raise TypeError(
                f"{form.family} cannot allocate a {kind.__name__}; pass {', '.join(form.results)} too, "
                "or use PyTorch, CuPy or a framework with the array API"
            )
        return framework

    def _length(self, length: Mapping[str, Any], arguments: Sequence[Any]) -> Any:
        wanted, given, name = length["wanted"], length["given"], length["tensor"]
        if given is None:
            return wanted["plus"]
        shape = arguments[self._positions[name]].shape
        if len(shape) <= length["dimension"]:
            raise ValueError(f"{self._form.family}: {name} has the shape {list(shape)}, which has too few dimensions")
        if wanted == given:
            return shape[length["dimension"]]
        size = (shape[length["dimension"]] - given["plus"]) * given["over"] // given["times"]
        return size * wanted["times"] // wanted["over"] + wanted["plus"]

    def allocate(self, arguments: Sequence[Any], framework: Framework) -> list[Any]:
        """The inputs' shapes and types are checked later, by the dispatcher."""
        like, made = arguments[self._needed[0]], []
        for output in self._records:
            dtype = output["dtype"] or arguments[self._positions[output["type_of"]]].dtype
            shape = [self._length(length, arguments) for length in output["shape"]]
            made.append(framework.empty(like, shape, dtype, output))
        return made

    def for_launch(self, arguments: Sequence[Any], outputs: Sequence[Any], framework: Framework) -> tuple[object, ...]:
        """The arguments of the form that writes."""
        found = list(arguments)
        if framework is _TORCH:
            for index, layout in self._layouts:
                found[index] = _in_layout(found[index], layout)
        for place, output in zip(self._places, outputs):
            found.insert(place, output)
        return tuple(found)
