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


class AlreadyMade(Exception):
    """A member has its object without its remaining actions. `messages` are all that its compile would say."""

    def __init__(self, messages: str) -> None:
        self.messages = messages


class Turn(NamedTuple):
    """What an action has while it runs. `environ` is that of its programs. It calls `pass_on` when its load changes."""

    run: Run
    environ: Mapping[str, str]
    threads: int = 1
    pass_on: Callable[[], None] = lambda: None


class Load(str, enum.Enum):
    """What kind of work an action is. The pool predicts its time and memory from that. Light ones need no order."""

    LIGHT = "light"
    TWIN = "look for a twin"
    WAITING = "wait for a twin"
    PREPROCESSOR = "preprocess"
    SHARED_START = "parse the shared start"
    HOST_FRONT_END = "cudafe++"
    DEVICE_FRONT_END = "cicc's front end"
    OPTIMISER = "cicc's optimiser"
    ASSEMBLER = "ptxas"
    PRECOMPILER = "precompile the shared start"
    HOST_COMPILER = "host compile"
    WHOLE = "whole compile"

    @property
    def later(self) -> "Load":
        """What it becomes once it has passed on."""
        return {Load.DEVICE_FRONT_END: Load.OPTIMISER, Load.TWIN: Load.WAITING}.get(self, self)


class EarlyOutput(NamedTuple):
    """An output that others may read while its action still runs, as soon as it ends with these bytes."""

    path: str
    ending: bytes


@dataclass(frozen=True, eq=False)
class Action:
    """A program with its `arguments`, or a function to `perform` instead, which returns its messages.

    It waits until each of its `inputs` that is among others' `outputs` has been made. `environ` is added to the
    compile's own. `member` is the position of the member that it serves, or None if it serves all.
    """

    arguments: Sequence[str] = ()
    environ: Mapping[str, str] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    load: Load = Load.LIGHT
    member: int | None = None
    perform: Callable[[Turn], str] | None = None
    early_output: EarlyOutput | None = None

    def after(self, *outputs: str) -> "Action":
        return replace(self, inputs=[*self.inputs, *outputs])


@dataclass
class Product:
    """What a graph's actions find out about one member: the files that it read, and whether it names its folder.

    For a stand-in, `headers` has what each pass's text enters, by the pass's number. The host's pass is the first.
    `when_made` is told the member's messages once its object is whole.
    """

    inputs: set[str] = field(default_factory=set)
    names_folder: bool = False
    headers: dict[int, list[str]] = field(default_factory=dict)
    when_made: Callable[[str], None] = lambda _: None


class Graph(NamedTuple):
    """The actions of one compile, in the order of their messages, and a product for each member."""

    actions: Sequence[Action]
    products: Sequence[Product]
