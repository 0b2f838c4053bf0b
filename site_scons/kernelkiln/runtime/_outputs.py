"""Allocating an operator's outputs on its inputs' device, in the framework that those come from."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ._operator import Signature, is_tensor


def _is_of(tensor: object, module: str, kind: str) -> bool:
    """A framework that is not imported has made no tensor."""
    framework = sys.modules.get(module)
    return framework is not None and isinstance(tensor, getattr(framework, kind))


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
    tensor = tensor.resolve_conj().resolve_neg()
    if layout == "dense" or (layout == "rows" and tensor.dim() and tensor.stride(-1) != 1):
        return tensor.contiguous()
    if layout == "columns" and tensor.dim() and tensor.stride(0) != 1:
        backwards = tuple(range(tensor.dim())[::-1])
        return tensor.permute(backwards).contiguous().permute(backwards)
    return tensor


class Outputs:
    """The tensors that the form `returning` allocates. `records` describe them, and `writing` is the other form."""

    def __init__(self, records: Sequence[Mapping[str, Any]], returning: Signature, writing: Signature) -> None:
        self._records, self._form = records, returning
        self._places = [writing.names.index(record["name"]) for record in records]
        self._needed = [index for index in returning.tensors if not returning.arguments[index]["optional"]]
        self._layouts = {i: returning.arguments[i]["layout"] for i in returning.tensors if i not in returning.written}

    def _length(self, length: Mapping[str, Any], arguments: Sequence[Any]) -> Any:
        wanted, given, name = length["wanted"], length["given"], length["tensor"]
        if given is None:
            return wanted["plus"]
        shape = arguments[self._form.names.index(name)].shape
        if len(shape) <= length["dimension"]:
            raise ValueError(f"{self._form.family}: {name} has the shape {list(shape)}, which has too few dimensions")
        size = (shape[length["dimension"]] - given["plus"]) * given["over"] // given["times"]
        return size * wanted["times"] // wanted["over"] + wanted["plus"]

    def allocate(self, arguments: Sequence[Any]) -> list[Any]:
        """From the arguments of the form that returns them. The dispatcher checks the inputs' shapes and types."""
        form = self._form
        for index in self._needed:
            if not is_tensor(arguments[index]):
                raise TypeError(f"{form.family}: {form.names[index]} must be a tensor")
        like = arguments[self._needed[0]]
        if _is_of(like, "torch", "Tensor"):
            empty = _empty_in_torch
        elif _is_of(like, "cupy", "ndarray"):
            empty = _empty_in_cupy
        elif hasattr(like, "__array_namespace__"):
            empty = _empty_by_array_api
        else:
            raise TypeError(
                f"{form.family} cannot allocate a {type(like).__name__}; pass {', '.join(form.results)} too, "
                "or use PyTorch, CuPy or a framework with the array API"
            )
        made = []
        for output in self._records:
            dtype = output["dtype"] or arguments[form.names.index(output["type_of"])].dtype
            made.append(empty(like, [self._length(length, arguments) for length in output["shape"]], dtype, output))
        return made

    def for_launch(self, arguments: Sequence[Any], outputs: Sequence[Any]) -> tuple[object, ...]:
        """The arguments of the form that writes."""
        found = list(arguments)
        for index, layout in self._layouts.items():
            if _is_of(found[index], "torch", "Tensor"):
                found[index] = _in_layout(found[index], layout)
        for place, output in zip(self._places, outputs):
            found.insert(place, output)
        return tuple(found)


def has_own_stream(tensor: object) -> bool:
    """Whether its framework, as JAX does, works on a stream that does not wait for our launches."""
    return not _is_of(tensor, "torch", "Tensor") and not _is_of(tensor, "cupy", "ndarray")
