"""A family's plain call, and the same under `torch.ops`. The dispatcher infers the sizes and picks the instance."""

import importlib.util
import keyword
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# PyTorch's schema parser refuses these, or it writes them into Python code.
_KEYWORDS = frozenset([*keyword.kwlist, "Ellipsis", "NoneType"])
# torch.compile passes an operator's arguments by name to functions that have these parameters of their own.
_TAKEN_BY_TORCH = _KEYWORDS | {"mode", "ctx"}


class Signature:
    """The arguments of a plain call: the tensors and numbers that cannot be inferred, and then the axes."""

    def __init__(self, family: str, arguments: Sequence[Mapping[str, Any]]) -> None:
        self._family, self._arguments = family, arguments
        self.names = [argument["name"] for argument in arguments]
        self._defaults = {argument["name"]: argument["default"] for argument in arguments if argument["optional"]}

    def complete(self, given: tuple[object, ...], named: Mapping[str, object]) -> tuple[object, ...]:
        """All the arguments, by position."""
        rest = self.names[len(given) :]
        missing = [name for name in rest if name not in named and name not in self._defaults]
        if missing or len(given) > len(self.names) or any(name not in rest for name in named):
            lacks = f"; {', '.join(missing)} must be given" if missing else ""
            raise TypeError(f"{self._family} takes {', '.join(self.names)}, each once{lacks}")
        return given + tuple([named[name] if name in named else self._defaults[name] for name in rest])

    def _torch_name(self, name: str) -> str:
        """An argument's name in the schema, with underscores after it where PyTorch cannot take it."""
        free = name
        while free in _TAKEN_BY_TORCH or (free != name and free in self.names):
            free += "_"
        return free

    def schema(self) -> str:
        """In PyTorch's words, where an argument with a default must not come before one without."""
        words: list[str] = []
        trailing = True
        for index, argument in reversed(list(enumerate(self._arguments))):
            kind = f"Tensor(a{index}!)" if argument["written"] else argument["kind"]
            trailing = trailing and argument["optional"]
            if argument["kind"] == "Tensor" and argument["optional"]:
                kind += "?"
            default = f"={argument['default']!r}" if trailing else ""
            words.insert(0, f"{kind} {self._torch_name(argument['name'])}{default}")
        return f"({', '.join(words)}) -> ()"

    @property
    def written(self) -> list[str]:
        return [self._torch_name(argument["name"]) for argument in self._arguments if argument["written"]]


def register_with_torch(
    library: str, family: str, signature: Signature, launch: Callable[..., None]
) -> tuple[Any, Callable[[], bool]]:
    """The operator `library::family`, and a test for whether PyTorch is tracing. Without PyTorch it never is."""
    if importlib.util.find_spec("torch") is None:
        return None, bool
    import torch  # type: ignore[import-not-found, unused-ignore]

    if not hasattr(torch.library, "custom_op"):
        return None, bool

    def on_gpu(*arguments: object) -> None:
        launch(signature.complete(arguments, {}))

    name = f"{library}::{family}_" if family in _KEYWORDS else f"{library}::{family}"
    operator = torch.library.custom_op(name, on_gpu, mutates_args=signature.written, schema=signature.schema())
    operator.register_fake(lambda *arguments: None)
    return operator, torch.compiler.is_compiling
