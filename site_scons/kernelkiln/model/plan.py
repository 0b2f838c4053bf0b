"""The work of one build."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kernelkiln.model.action import Hit
from kernelkiln.model.items import Item, Unit
from kernelkiln.model.receipt import Stored


class Demand(NamedTuple):
    """What one compile is predicted to need."""

    seconds: float
    peak_bytes: int
    cores: int = 1


@dataclass(frozen=True)
class Forecast:
    """How long some jobs take together, and the most memory that they hold at once."""

    seconds: float
    peak_bytes: int


class Reason(NamedTuple):
    """Why something was done to a file, or was not. Reasons are counted by their `cause`, and `detail` names things."""

    cause: str
    detail: str = ""

    def __str__(self) -> str:
        return self.detail or self.cause


# The ends of the causes for not fusing that a user can remove. The report's advice knows them by these.
CHANGES_MEANING = "fusing could change its meaning"
FOUND_EARLIER = "an earlier build found that it cannot be fused"
PREVENTS_FUSING = "prevents fusing"


class Ready(NamedTuple):
    """An item whose object exists: in the build folder, or as a `hit` of the cache. `headers` are for a depfile."""

    item: Item
    stored: Stored
    hit: Hit | None = None
    headers: str = ""

    @property
    def cached(self) -> bool:
        return self.hit is not None


def by_unit(entries: Iterable[Ready]) -> list[list[Ready]]:
    """Those that were cut from one unit stand together, and any other stands alone."""
    units: dict[object, list[Ready]] = {}
    for ready in entries:
        units.setdefault(ready.stored.receipt.unit or ready.item.order, []).append(ready)
    return list(units.values())


def units_of(entries: Iterable[Ready]) -> list[Unit]:
    return [Unit(tuple(ready.item for ready in unit)) for unit in by_unit(entries)]


@dataclass(frozen=True)
class Plan:
    """What is reused, what is compiled, why, and the estimates.

    `wanted` is what the result will hold. `groups` has the `units` that may be packed again among themselves.
    """

    wanted: tuple[Item, ...]
    ready: tuple[Ready, ...]
    groups: tuple[tuple[Unit, ...], ...]
    demands: Mapping[Unit, Demand]
    # By the order of each item that is compiled.
    reasons: Mapping[int, Reason]
    guessed: frozenset[Unit]
    forecast: Forecast
    # The orders of those that could have shared a translation unit with another.
    fusable: frozenset[int] = frozenset()

    @cached_property
    def units(self) -> tuple[Unit, ...]:
        """Longest first."""
        return tuple(sorted((unit for group in self.groups for unit in group), key=lambda u: -self.demands[u].seconds))

    @property
    def has_work(self) -> bool:
        return bool(self.groups) or any(ready.cached for ready in self.ready)
