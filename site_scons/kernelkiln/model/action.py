"""One step of a compile, as a node of a graph."""

import enum
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol


class StepFailed(Exception):
    """A program ended with this status and output."""

    def __init__(self, status: int, output: str) -> None:
        self.status, self.output = status, output

    @classmethod
    def of(cls, program: str, status: int, output: str) -> "StepFailed":
        """`status` is negative for a signal."""
        last_words = f"{os.path.basename(program)} died due to signal {-status}\n" if status < 0 else ""
        return cls(status, output + last_words)


class Run(Protocol):
    """Runs a program to its end with `given` as its input, and returns what it printed. Raises `StepFailed`."""

    def __call__(self, arguments: Sequence[str], given: bytes = b"") -> str: ...


class Turn(NamedTuple):
    """What an action has while it runs. `environ` is that of its programs."""

    run: Run
    environ: Mapping[str, str]
    idle_cores: int


class Load(enum.Enum):
    """What an action demands, besides one core."""

    LIGHT = "little memory"
    PARSING = "the memory peak of its compile"
    KERNELS = "time for each kernel, which no unit can share"
    PARSING_THEN_KERNELS = "the first until its early output is there, and then the second"


class EarlyOutput(NamedTuple):
    """An output that others may read while its action still runs, as soon as it ends with these bytes."""

    path: str
    ending: bytes


@dataclass(frozen=True, eq=False)
class Action:
    """A program with its `arguments`, or a function to `perform` instead, which returns its messages.

    It waits for the actions whose `outputs` are among its `inputs`. `environ` is added to the compile's own.
    `member` is the position of the member that it serves, or None if it serves all.
    """

    arguments: Sequence[str] = ()
    environ: Mapping[str, str] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    demand: Load = Load.LIGHT
    member: int | None = None
    perform: Callable[[Turn], str] | None = None
    early_output: EarlyOutput | None = None

    def after(self, output: str) -> "Action":
        return replace(self, inputs=[*self.inputs, output])


@dataclass
class Product:
    """What a graph's actions find out about one member: the files that it read, and whether it names its folder.

    For a stand-in, `headers` has what each pass's text enters, by the pass's number. The host's pass is the first.
    """

    inputs: set[str] = field(default_factory=set)
    names_folder: bool = False
    headers: dict[int, list[str]] = field(default_factory=dict)


class Graph(NamedTuple):
    """The actions of one compile, of which the earlier get a core first, and a product for each member."""

    actions: Sequence[Action]
    products: Sequence[Product]
