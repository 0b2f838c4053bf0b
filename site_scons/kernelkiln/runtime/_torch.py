"""Operators under `torch.ops`, and which calls must go through them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
from torch.autograd import forward_ad  # type: ignore[import-not-found, unused-ignore]

from ._errors import NoGradient
from ._gradients import Backward, KernelCall, run_without_gradient, wants_gradient
from ._lazy_bits import has_lazy_bits, resolved
from ._signature import KEYWORDS, Signature

Run = Callable[[tuple[Any, ...]], Any]
# Looking these up would take a good part of each call.
_Tensor, _increment_version = torch.Tensor, torch.autograd.graph.increment_version
_is_compiling, _is_jit_tracing = torch.compiler.is_compiling, torch._C._is_tracing
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transforming, _keys_of = torch._C._are_functorch_transforms_active, torch._C._dispatch_keys
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# A tensor with any other dispatch key may not hold its values in memory of its own, as a view or a wrapper does.
_PLAIN_KEYS = ("CPU", "CUDA", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA")
_PLAIN_BITS = functools.reduce(
    operator.or_, (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr() for key in _PLAIN_KEYS)
)
_EVERY_DEVICE = "CompositeExplicitAutograd"


def _raise_no_gradient(gradient: Any, why: str) -> Any:
    raise NoGradient(why)


class Namespace:
    """One library's operators. A package that is imported again replaces those that it registered before."""

    def __init__(self, name: str) -> None:
        self.name, self.operators = name, getattr(torch.ops, name)
        if earlier := vars(self.operators).get("_kernelkiln_library"):
            earlier._destroy()
        self.library = self.operators._kernelkiln_library = torch.library.Library(name, "FRAGMENT")
        self.refuse = self.define(
            "_no_gradient",
            "(Tensor gradient, str why) -> Tensor",
            _raise_no_gradient,
            lambda gradient, why: gradient.new_empty((), dtype=torch.float32),
        )

    def define(self, name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        """`name` may end in that of an overload. `fake` gives the results of tensors that hold no data."""
        self.library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.library.impl(name, torch._disable_dynamo(real), _EVERY_DEVICE)
        torch.library.register_fake(f"{self.name}::{name}", fake, lib=self.library)
        packet, _, overload = name.partition(".")
        return getattr(getattr(self.operators, packet), overload or "default")


class TorchForm:
    """One form of an operator, for PyTorch's tensors. `run` launches it, and `fake` only allocates.

    Unless it is given a `backward`, a gradient raises an error that says `why_no_gradient`.
    """

    def __init__(self, namespace: Namespace, form: Signature, run: Run, fake: Run, why_no_gradient: str) -> None:
        self._form, self._launch = form, run
        self._refuse = lambda gradient: namespace.refuse(gradient, why_no_gradient)
        self.backward: Backward | None = None
        name = (f"{form.family}_" if form.family in KEYWORDS else form.family) + (".new" if form.results else "")
        self._operator = namespace.define(
            name,
            form.schema(),
            lambda *given: self._run_on_values(form.from_torch(given)),
            lambda *given: fake(form.from_torch(given)),
        )
        namespace.library.impl(name, torch._disable_dynamo(lambda *given: self._at_autograd(given)), "Autograd")
        # PyTorch's own handling of these bits takes a written tensor to be returned too.
        for key in ("Conjugate", "Negative"):
            namespace.library.impl(name, torch.library.fallthrough_kernel, key)

    def _run(self, arguments: tuple[Any, ...]) -> Any:
        result = self._launch(arguments)
        for index in self._form.written:
            # A backward that has kept the old contents then raises an error.
            if isinstance(tensor := arguments[index], _Tensor) and not tensor.is_inference():
                _increment_version(tensor)
        return result

    def _run_on_values(self, arguments: tuple[Any, ...]) -> Any:
        """A tensor with lazy bits is copied for the launcher, and back again if that writes it."""
        copies = {id(each): resolved(each) for each in arguments if isinstance(each, _Tensor) and has_lazy_bits(each)}
        result = self._run(tuple(copies.get(id(value), value) for value in arguments))
        for written in (arguments[index] for index in self._form.written):
            if id(written) in copies:
                written.copy_(copies[id(written)])
        return result

    def _below_autograd(self, arguments: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self._operator(*self._form.to_torch(arguments))

    def _differentiate(self, run: Run, arguments: tuple[Any, ...]) -> Any:
        if not wants_gradient([value for value in arguments if isinstance(value, _Tensor)], self._form.family):
            return run(arguments)
        if self.backward:
            return KernelCall.apply(self._form, self.backward, run, *arguments)
        return run_without_gradient(self._form, run, arguments, self._refuse)

    def _at_autograd(self, given: tuple[Any, ...]) -> Any:
        return self._differentiate(self._below_autograd, self._form.from_torch(given))

    def call(self, arguments: tuple[Any, ...]) -> Any:
        """PyTorch's dispatcher takes longer than a launch, so a call goes through it only if something is watching."""
        if _is_compiling():
            return self._operator(*self._form.to_torch(arguments))
        has_tensors = is_special = requires_grad = False
        for value in arguments:
            if isinstance(value, _Tensor):
                has_tensors = True
                is_special = is_special or type(value) not in _PLAIN_TYPES or _keys_of(value).raw_repr() & ~_PLAIN_BITS
                requires_grad = requires_grad or value.requires_grad
        if has_tensors and (is_special or _count_dispatch_modes() or _is_jit_tracing() or _is_transforming()):
            return self._operator(*self._form.to_torch(arguments))
        if requires_grad or forward_ad._current_level >= 0:
            return self._differentiate(self._run, arguments)
        return self._run(arguments)
