"""Gradients through a call: those of the manifest's backward, or an error when one is asked for."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]
from torch.autograd import forward_ad  # type: ignore[import-not-found, unused-ignore]

from ._errors import NoGradient
from ._signature import NEEDED, Signature


class Backward(NamedTuple):
    """A backward function, and what each of its parameters gets."""

    function: Callable[..., Any]
    takes: Mapping[str, str]


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return () if result is None else result if isinstance(result, tuple) else (result,)


class KernelCall(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """A call that has a backward. It keeps only the tensors that the backward takes."""

    @staticmethod
    def forward(context: Any, form: Signature, backward: Backward, run: Callable[..., Any], *arguments: Any) -> Any:
        result = run(arguments)
        values = zip((*form.names, *form.results), (*arguments, *_as_tuple(result)))
        taken = {name: value for name, value in values if name in backward.takes.values()}
        context.form, context.rule = form, backward
        context.tensor_names = [name for name, value in taken.items() if isinstance(value, torch.Tensor)]
        context.save_for_backward(*[taken.pop(name) for name in context.tensor_names])
        context.others = taken
        return result

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        form, backward = context.form, context.rule
        needed = frozenset(name for name, needs in zip(form.names, context.needs_input_grad[3:]) if needs)
        values = {NEEDED: needed, **context.others, **dict(zip(context.tensor_names, context.saved_tensors))}
        values.update(zip((f"grad_{name}" for name in form.results), gradients))
        found = backward.function(**{parameter: values[name] for parameter, name in backward.takes.items()})
        inputs = [form.names[index] for index in form.tensors]
        if not isinstance(found, Mapping) or any(name not in inputs for name in found):
            raise TypeError(f"the backward of {form.family} must return a dictionary with keys of {', '.join(inputs)}")
        if missing := sorted(needed - found.keys()):
            raise NoGradient(f"the backward of {form.family} gives no gradient for {missing[0]}; add one, or detach it")
        return (None, None, None, *(found[name] if name in needed else None for name in form.names))


class CallWithoutGradient(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Marks a tensor that a call has written, so that a gradient that reaches it raises an error."""

    @staticmethod
    def forward(context: Any, written: Any, refuse: Callable[[Any], Any], *sources: Any) -> Any:
        context.mark_dirty(written)
        context.refuse, context.kinds = refuse, [(tensor.shape, tensor.dtype) for tensor in (written, *sources)]
        return written

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        # This raises, except while PyTorch traces it: the backward of a compiled model may never be run.
        never = context.refuse(gradient)
        first, *rest = (never.to(dtype).expand(shape) for shape, dtype in context.kinds)
        return (first, None, *rest)


def _mark(written: Any, sources: Sequence[Any], refuse: Callable[[Any], Any], family: str) -> None:
    if not isinstance(written, torch.Tensor):
        return
    if not written.is_floating_point() and not written.is_complex():
        return
    others = [source for source in sources if source is not written]
    is_marked = type(written.grad_fn).__name__ == "CallWithoutGradientBackward"
    if is_marked and others and type(written) is torch.Tensor and written._base is None:
        # A buffer that is written again and again would keep the history of every call.
        written.detach_()
    try:
        CallWithoutGradient.apply(written, refuse, *others)
    except RuntimeError as error:
        # PyTorch lets nothing change the history of a leaf, or of some views.
        warnings.warn(f"{family} passes no gradient on; call it under torch.no_grad(). {error}", stacklevel=1)


def wants_gradient(tensors: Sequence[Any], family: str) -> bool:
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NoGradient(f"{family} has no gradient in forward mode; use backward() or torch.autograd.grad")
    return bool(torch.is_grad_enabled()) and any(tensor.requires_grad for tensor in tensors)


def run_without_gradient(
    form: Signature, run: Callable[..., Any], arguments: tuple[Any, ...], refuse: Callable[[Any], Any]
) -> Any:
    """The call succeeds, since a model that only infers also has weights that could be trained."""
    with torch.no_grad():
        result = run(arguments)
    sources = [value for value in arguments if isinstance(value, torch.Tensor) and value.requires_grad]
    for written in (*_as_tuple(result), *(arguments[index] for index in form.written)):
        _mark(written, sources, refuse, form.family)
    return result
