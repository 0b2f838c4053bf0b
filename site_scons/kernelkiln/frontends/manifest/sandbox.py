"""Jinja's stock sandbox, with the limits that it lacks: on how long a template runs, and how large its values grow.

Only what Jinja documents is used: the sandbox's `call` and `call_binop`, filters, and its syntax tree.
"""

import contextvars
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from kernelkiln.base.errors import KilnError

MAX_OUTPUT_CHARACTERS = 256 * 1024
MAX_LOOP_STEPS = 100_000
MAX_HANDLED_CHARACTERS = 32 * 2**20
MAX_INTEGER_BITS = 4096
# These make a result as long as a number that they are given, or as the product of their arguments' lengths.
_PADDING = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "to_bytes", "tojson")
_REPEATING = ("replace", "join", "indent", "wordwrap", "translate", "expandtabs")


@dataclass
class _Allowance:
    steps: int = MAX_LOOP_STEPS
    characters: int = MAX_HANDLED_CHARACTERS


_allowance: contextvars.ContextVar[_Allowance] = contextvars.ContextVar("allowance")


def begin() -> None:
    """Start the limits afresh, for one evaluation."""
    _allowance.set(_Allowance())


def _too_large() -> KilnError:
    return KilnError(f"a value is past the limit on size of {MAX_OUTPUT_CHARACTERS} characters")


def _step() -> None:
    allowance = _allowance.get()
    allowance.steps -= 1
    if allowance.steps < 0:
        raise KilnError(f"it loops more than the limit of {MAX_LOOP_STEPS} times")


def _size(value: object) -> int:
    """About the length of a value's text. Counting stops past the limit."""
    total, pending = 0, [value]
    while pending and total <= MAX_OUTPUT_CHARACTERS:
        item = pending.pop()
        if isinstance(item, Mapping):
            pending += [*item.keys(), *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
        total += len(item) if isinstance(item, str | bytes | range) else 1
    return total


def _checked(value: Any) -> Any:
    size, allowance = _size(value), _allowance.get()
    allowance.characters -= size
    if size > MAX_OUTPUT_CHARACTERS:
        raise _too_large()
    if allowance.characters < 0:
        raise KilnError(f"it handles more than the limit of {MAX_HANDLED_CHARACTERS} characters")
    return value


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


class _Namespace(Namespace):
    """Its text leaves out its values, which were each measured when they were made, and together could be any size."""

    def __repr__(self) -> str:
        return "<namespace>"


def _range(*arguments: int) -> range:
    steps = range(*arguments)
    if steps[MAX_LOOP_STEPS:]:
        raise KilnError(f"it loops more than the limit of {MAX_LOOP_STEPS} times")
    return steps


def _check_growth(subject: Any, name: str, *arguments: Any) -> Any:
    """Refuse, before it is made, a result that would be far larger than what it is made of. Returns the subject."""
    if isinstance(subject, Iterator):
        subject = list(_counted(subject))
    numbers = [abs(argument) for argument in arguments if isinstance(argument, int)]
    if name in ("format", "format_map", "%") and isinstance(subject, str):
        widths = [int(digits[:12]) for digits in re.findall(r"[%:][^\s\d%{}]*(?:\d*\.)?(\d+)", subject)]
        given = [
            n for n in (*numbers, *(n for a in arguments if isinstance(a, tuple) for n in a)) if isinstance(n, int)
        ]
        size = sum(widths + (given if re.search(r"%\W*\*|:[^}]*\{", subject) else []))
        size += len(re.findall("[%{]", subject)) * max(map(_size, arguments), default=0)
    else:
        size = max(numbers, default=0) if name in _PADDING else 0
        if name in _REPEATING:
            size = max(size, *map(_size, arguments), 0) * _size(subject)
    if size > MAX_HANDLED_CHARACTERS // 8:
        raise _too_large()
    return _checked(subject)


class _Instrument(NodeTransformer):
    """Rewrites a template so that every loop is counted and every value that is made is measured."""

    def __init__(self, repeats: bool) -> None:
        self._repeats = repeats

    def _through(self, name: str, node: nodes.Expr, *arguments: nodes.Expr) -> nodes.Expr:
        return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node, *arguments, **options)
        if isinstance(node, nodes.For):
            node.iter = self._through("_counted", node.iter)  # type: ignore[arg-type]
        elif isinstance(node, nodes.Output) and self._repeats:
            node.nodes = [self._through("_checked", part) for part in node.nodes]
        elif isinstance(node, nodes.Filter) and node.node is not None:
            given = [*node.args, *(keyword.value for keyword in node.kwargs)]
            node.node = self._through("_check_growth", node.node, nodes.Const(node.name), *given)
            return self._through("_checked", node)
        elif isinstance(node, nodes.Concat | nodes.Add | nodes.List | nodes.Dict) or (
            isinstance(node, nodes.Tuple) and node.ctx == "load"
        ):
            return self._through("_checked", node)
        return node


class Sandbox(ImmutableSandboxedEnvironment):
    """The environment in which expressions and templates run."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, **options: Any) -> None:
        super().__init__(optimized=False, **options)
        self.globals = {"range": _range, "namespace": _Namespace}
        self.filters |= {function.__name__: function for function in (_checked, _counted, _check_growth)}

    def limited(self, source: str) -> nodes.Template:
        """The text's syntax tree, with the limits built in. Call `begin()` before each use of its template."""
        tree = self.parse(source)
        repeats = bool(tree.find(nodes.For) or tree.find(nodes.Macro))
        _Instrument(repeats).visit(tree).set_environment(self)
        # Jinja works out constant expressions while it compiles.
        begin()
        return tree

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        _step()
        # The sandbox hands out `format` in a wrapper of its own.
        subject = getattr(inspect.unwrap(function) if inspect.isfunction(function) else function, "__self__", None)
        if isinstance(subject, str | int):
            given = [option for name, option in options.items() if not name.startswith("_")]
            _check_growth(subject, function.__name__, *arguments, *given)
        return _checked(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        numbers = [side for side in (left, right) if isinstance(side, int)]
        if operator == "%":
            _check_growth(left, operator, right)
            too_large = False
        elif len(numbers) == 2:
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            too_large = bits > MAX_INTEGER_BITS
        else:
            repeated = left if isinstance(right, int) else right
            too_large = (
                bool(numbers) and hasattr(repeated, "__len__") and len(repeated) * numbers[0] > MAX_OUTPUT_CHARACTERS
            )
        if too_large:
            raise KilnError(f"the result of `{operator}` is past the limit on size")
        return _checked(super().call_binop(context, operator, left, right))
