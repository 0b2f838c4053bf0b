"""A family's axes and the points on them."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kernelkiln.base.errors import Problems, suggest
from kernelkiln.frontends.manifest.expressions import BUILT_IN_NAMES, as_cxx, labelled
from kernelkiln.frontends.manifest.models import KernelTable, Scalar, for_json

MAX_INSTANCES = 200_000
IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True)
class Value:
    """`label` is what callers select by, `word` its part of an instance's name, `seen` what Jinja is given."""

    label: Scalar
    word: str
    seen: object


@dataclass(frozen=True)
class Space:
    """A family's points: the product of its axes, and single ones."""

    axes: tuple[str, ...] = ()
    product: tuple[tuple[Value, ...], ...] | None = None
    singles: tuple[tuple[Value, ...], ...] = ()

    def __len__(self) -> int:
        return (0 if self.product is None else math.prod(map(len, self.product))) + len(self.singles)

    def values(self, axis: str) -> tuple[Value, ...]:
        """Those that span the product come first."""
        index = self.axes.index(axis)
        found = (*(self.product[index] if self.product else ()), *(point[index] for point in self.singles))
        return tuple({as_cxx(value.label): value for value in found}.values())

    def points(self) -> Iterator[tuple[Value, ...]]:
        """Neighbours differ in the last axes. Fused, they share the most template instantiations."""
        return itertools.chain(() if self.product is None else itertools.product(*self.product), self.singles)


def _value(label: Scalar, text: Scalar | None = None) -> Value:
    if text is not None and isinstance(label, str) and re.fullmatch("0|[1-9][0-9]{0,17}", label):
        label = int(label)
    word = as_cxx(label)
    if isinstance(label, int | float):
        word = word.replace("-", "m").replace(".", "p")
    seen = labelled(label, as_cxx(text)) if text is not None and isinstance(label, str | int) else label
    return Value(for_json(label), re.sub(r"[^A-Za-z0-9_]+", "_", word).strip("_"), seen)


def _single(given: Scalar | Mapping[str, Scalar], known: Mapping[str, Value] | None) -> Value | str:
    """One coordinate of an `[[instance]]`, or what is wrong with it. `known` holds a labelled axis's values."""
    if isinstance(given, Mapping):
        return _value(*next(iter(given.items()))) if len(given) == 1 else 'write one { label = "C++ text" }'
    if known is None:
        return _value(given)
    return known.get(as_cxx(given)) or f"unknown label '{given}'" + suggest(as_cxx(given), known)


def read_space(kernel: KernelTable, file: str, problems: Problems) -> Space:
    product, labels = {}, {}
    for axis, values in kernel.axes.items():
        if isinstance(values, dict):
            product[axis] = tuple(_value(label, text) for label, text in values.items())
            labels[axis] = {as_cxx(value.label): value for value in product[axis]}
        else:
            product[axis] = tuple(map(_value, values))
        if not values:
            problems.add(f"{file}: axes.{axis}", "an axis needs at least one value")
        if not all(value.word for value in product[axis]):
            problems.add(f"{file}: axes.{axis}", 'a value has no letter or digit; give it a label: { name = "text" }')

    axes = tuple(product or (kernel.instance[0] if kernel.instance else ()))
    for axis in axes:
        if axis in BUILT_IN_NAMES or not IDENTIFIER.fullmatch(axis):
            problems.add(f"{file}: axes.{axis}", "name an axis with letters, digits and _, and not sm, arch or cuda")

    singles = []
    for index, point in enumerate(kernel.instance):
        where = f"{file}: instance[{index}]"
        for axis in point:
            if axis not in axes:
                problems.add(f"{where}.{axis}", "unknown axis" + suggest(axis, axes))
        coordinates = []
        for axis in axes:
            value = _single(point[axis], labels.get(axis)) if axis in point else "every axis needs a value"
            if isinstance(value, str):
                problems.add(f"{where}.{axis}", value)
            else:
                coordinates.append(value)
        singles.append(tuple(coordinates))

    total = math.prod(map(len, product.values())) + len(singles)
    if total > MAX_INSTANCES:
        advice = "shorten an axis, or list the points you need as [[instance]]"
        problems.add(f"{file}: axes", f"{total:,} instances pass the limit of {MAX_INSTANCES:,}; {advice}")
        return Space(axes)
    has_launcher = bool(kernel.call or any(rule.call for rule in kernel.rule))
    return Space(axes, tuple(product.values()) if product or (has_launcher and not singles) else None, tuple(singles))
