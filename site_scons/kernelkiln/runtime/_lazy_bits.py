"""PyTorch's tensors whose memory does not hold their values, since they are conjugated or negated lazily."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any


def has_lazy_bits(tensor: Any) -> bool:
    return bool(tensor.is_conj() or tensor.is_neg())


def resolved(tensor: Any) -> Any:
    """The tensor, or a copy whose memory holds its values."""
    return tensor.resolve_conj().resolve_neg()


def refuse_lazy_bits(callee: str, names: Iterable[str], arguments: Iterable[object]) -> None:
    """DLPack has no word for these bits, so a launcher would get other values."""
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
    for name, value in zip(names, arguments):
        if isinstance(value, tensor_type) and has_lazy_bits(value):
            raise ValueError(
                f"{callee}: {name} is conjugated or negated lazily; pass {name}.resolve_conj().resolve_neg()"
            )
