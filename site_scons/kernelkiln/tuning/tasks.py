"""From an operator and its shapes to candidates, to the worker's tasks, and from the times to a table's rows."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from kernelkiln.base.errors import KilnError
from kernelkiln.frontends.manifest.expand import instance_name
from kernelkiln.frontends.manifest.family import Family
from kernelkiln.frontends.manifest.models import Scalar
from kernelkiln.frontends.manifest.operator import Operator, element_of
from kernelkiln.frontends.manifest.tuned import Row
from kernelkiln.tuning.choosing import smallest_set
from kernelkiln.tuning.protocol import TensorSpec
from kernelkiln.tuning.results import Measured, Results
from kernelkiln.tuning.shapes import Shape


class Tuned:
    """One operator as the tuner sees it."""

    def __init__(self, family: Family, operator: Operator) -> None:
        self.family, self.operator = family, operator
        self._points = {
            instance_name(family, point): {a: v.label for a, v in zip(family.space.axes, point, strict=True)}
            for point in family.space.points()
        }
        self._by_group: dict[tuple[Scalar, ...], list[str]] = defaultdict(list)
        for name, values in self._points.items():
            self._by_group[self.group(values)].append(name)

    def group(self, values: Mapping[str, Scalar]) -> tuple[Scalar, ...]:
        """Instances compete only with those that serve the same calls."""
        return tuple(values[axis] for axis in self.operator.fixed)

    def candidates(self, shape: Shape) -> list[str]:
        return self._by_group.get(self.group(shape), [])

    def tensors(self, shape: Shape) -> dict[str, TensorSpec]:
        found = {}
        for operand in self.operator.operands:
            element: tuple[int, int] | None = operand.element
            if axis := operand.type_axis:
                element = next(element_of(v) for v in self.family.space.values(axis) if v.label == shape[axis])
            if not element or not element[1]:
                where = f"{self.family.manifest}: operator.tensors.{operand.name}"
                raise KilnError(f"{where}: tuning must know the type of its elements; give it a `dtype`")
            lengths = tuple(max(extent.of(shape), 0) for extent in operand.shape)
            found[operand.name] = TensorSpec(lengths, element, operand.written)
        return found

    def values(self, shape: Shape) -> dict[str, Scalar]:
        """The shape, with the strides of contiguous tensors."""
        reals = {passing.param.name for passing in self.operator.scalars if passing.kind == "real"}
        values = {name: float(value) if name in reals else value for name, value in shape.items()}
        for operand, spec in zip(self.operator.operands, self.tensors(shape).values(), strict=True):
            for index, extent in enumerate(operand.strides):
                dense = math.prod(spec.shape[index + 1 :])
                if extent.name:
                    values.setdefault(extent.name, (dense - extent.plus) * extent.over // extent.times)
                if extent.of(values) != dense and spec.shape[index] > 1:
                    where = f"{self.family.manifest}: operator.tensors.{operand.name}.strides"
                    raise KilnError(f"{where}: tuning makes contiguous tensors, so list the longest stride first")
        return values

    def kept(self, results: Results, shapes: Sequence[Measured], tolerance: float) -> list[str]:
        groups = defaultdict(list)
        for measured in shapes:
            groups[self.group(measured.shape)].append(results.times(measured))
        return sorted(name for times in groups.values() for name in smallest_set(times, tolerance))

    def row(self, measured: Measured, kept: Collection[str]) -> Row:
        time, winner = min((time, name) for name, time in measured.microseconds.items() if name in kept)
        shape = {name: measured.shape[name] for name in (*self.operator.fixed, *self.operator.sizes)}
        return Row(shape, {axis: self._points[winner][axis] for axis in self.operator.tuned}, time)
