"""A family that is called with tensors alone."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ._errors import LaunchError
from ._family import MISS, Family, as_uint64
from ._lazy_bits import refuse_lazy_bits
from ._outputs import Outputs
from ._signature import Signature, backward_module, label_text

if TYPE_CHECKING:
    from ._library import Library


def _one_or_all(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


class Operator(Family):
    """A family that can be called with tensors. It infers their sizes, and picks the instance.

    A call that is given the outputs writes into them. One that leaves them out allocates and returns them.
    """

    def __init__(self, library: Library, name: str, record: Mapping[str, Any]) -> None:
        super().__init__(library, name, record)
        self._writing = Signature(name, record["operator"])
        self._returning = Signature(name, record["operator"], [output["name"] for output in record["outputs"]])
        self._outputs = Outputs(record["outputs"], self._returning, self._writing)
        self._count = len(self._writing.names)
        # The commonest call that returns: all its arguments by position, which are too few for the form that writes.
        count = len(self._returning.names)
        self._count_that_only_returns = count if self._writing.bind((None,) * count, {}) is None else None
        self._given_axes = [(n, axis) for n, axis in enumerate(self._writing.names) if axis in self.axes]
        self._uint64 = [n for n, wide in enumerate(self._writing.names) if wide in record["uint64"]]
        self._write: Callable[[tuple[object, ...]], Any] = self._run_without_torch
        self._return: Callable[[tuple[object, ...]], Any] = self._run_into_new
        self._advice = "".join(f"; it cannot allocate its results, since {why}" for why in record["obstacles"][:1])
        if self._returning.results:
            self._advice = (
                f"; to have {', '.join(self._returning.results)} returned, give {', '.join(self._returning.names)}"
            )

    def register_with_torch(self, namespace: Any) -> None:
        """For the library: from now on, calls with PyTorch's tensors take part in its tracing and its gradients."""
        from ._torch import TorchForm

        why = f"{self.name} has no gradient: its manifest names no `backward`. Add one, or detach its inputs"
        why_not_in_place = why
        if self._record["backward"] is not None:
            returning = f"{self.name}({', '.join(self._returning.names)})"
            why_not_in_place = f"{self.name} has no gradient when it is given its outputs; use what {returning} returns"
        self._write = TorchForm(namespace, self._writing, self._run, lambda _: None, why_not_in_place).call
        if self._returning.results:
            self._torch_form = TorchForm(namespace, self._returning, self._run_into_new, self._only_allocate, why)
            self._return = self._torch_form.call

    def import_backward(self) -> None:
        from ._gradients import Backward

        if self._record["backward"] is not None:
            module = importlib.import_module(f".{backward_module(self.name)}", self.__module__)
            self._torch_form.backward = Backward(module.backward, self._record["backward"])

    @functools.cached_property
    def _launch(self) -> Callable[..., int]:
        return self._library.bind(self.name, "bind_operator")

    @property
    def last_instance(self) -> str:
        """The instance that this thread's last plain call chose."""
        return self._library.last_instance()

    def _for_dispatcher(self, arguments: tuple[object, ...]) -> tuple[object, ...]:
        converted = list(arguments)
        for index, axis in self._given_axes:
            self._word(axis, arguments[index])
            converted[index] = list(self._words[axis]).index(label_text(arguments[index]))
        for index in self._uint64:
            converted[index] = as_uint64(arguments[index])
        return tuple(converted)

    def __call__(self, *arguments: object, **named: object) -> Any:
        if named or len(arguments) != self._count:
            if not named and len(arguments) == self._count_that_only_returns:
                return self._return(arguments)
            writing = self._writing.bind(arguments, named)
            if self._returning.results and (writing is None or not self._writing.has_tensors_in_place(writing)):
                returning = self._returning.bind(arguments, named)
                if returning is not None and self._returning.has_tensors_in_place(returning):
                    return self._return(returning)
            arguments = self._writing.complete(arguments, named, self._advice) if writing is None else writing
        return self._write(arguments)

    def new(self, /, *arguments: object, **named: object) -> Any:
        """Allocate the outputs and return them, even where the arguments would also fit the form that writes."""
        if not self._returning.results:
            raise TypeError(f"{self.name} must be given the tensors that it writes{self._advice}")
        return self._return(self._returning.complete(arguments, named))

    def _only_allocate(self, arguments: tuple[object, ...]) -> Any:
        return _one_or_all(self._outputs.allocate(arguments, self._outputs.framework_of(arguments)))

    def _run_into_new(self, arguments: tuple[object, ...]) -> Any:
        framework = self._outputs.framework_of(arguments)
        outputs = self._outputs.allocate(arguments, framework)
        self._run(self._outputs.for_launch(arguments, outputs, framework))
        if framework.has_own_stream:
            self._library.wait(int(outputs[0].__dlpack_device__()[1]))
        return _one_or_all(outputs)

    def _run_without_torch(self, arguments: tuple[object, ...]) -> None:
        """A PyTorch that is too old to register with can still have made the tensors."""
        refuse_lazy_bits(self.name, self._writing.names, arguments)
        self._run(arguments)

    def _run(self, arguments: tuple[object, ...]) -> None:
        if self._given_axes or self._uint64:
            arguments = self._for_dispatcher(arguments)
        status = self._launch(*arguments)
        if status >= MISS:
            self._library.resolve(self.last_instance, status - MISS)
            status = self._launch(*arguments)
        if status:
            raise LaunchError(self.last_instance, status, self._library.last_error())
