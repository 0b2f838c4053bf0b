"""What a worker and the pool say to each other while a compile runs. Each message is one line of JSON."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelkiln.model.task import Load

NEWS_PREFIX = "kernelkiln-news "


class Outline(NamedTuple):
    """A task as the pool knows it. It `needs` others, by number, to have ended, and those in `needs_parsed` less."""

    load: Load
    member: int | None = None
    needs: Sequence[int] = ()
    needs_parsed: Sequence[int] = ()


class News(NamedTuple):
    """What has happened in a graph. It has an `outline` at first, and a new one if the compile starts again.

    A `ready` task waits for its `Go`. One that has `passed` goes on with another load: cicc's front end has ended,
    or the wait for a twin has begun.
    """

    outline: Sequence[Outline] = ()
    ready: Sequence[int] = ()
    passed: Sequence[int] = ()
    ended: Sequence[int] = ()

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "News":
        outline, *numbers = fields
        return cls([Outline(Load(load), *rest) for load, *rest in outline], *numbers)


class Go(NamedTuple):
    """A task may start, with so many threads where it can use them."""

    task: int
    threads: int = 1
    huge_pages: bool = False
