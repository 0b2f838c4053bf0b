"""The graph of one compile. A task runs an action or takes its result from the cache, or is a step of our own."""

import contextlib
import enum
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from kernelkiln.model.action import Inputs
from kernelkiln.model.observation import Observation
from kernelkiln.model.timing import Included


class StepFailed(Exception):
    """A program ended with this status and output."""

    def __init__(self, status: int, output: str) -> None:
        self.status, self.output = status, output

    @property
    def is_an_exit(self) -> bool:
        """Whether the program ended by itself. A shell gives a signal as 128 and its number."""
        return 0 < self.status < 126 or self.status == 255

    @classmethod
    def of(cls, program: str, status: int, output: str) -> "StepFailed":
        """`status` is negative for a signal."""
        last_words = f"{os.path.basename(program)} died due to signal {-status}\n" if status < 0 else ""
        return cls(status, output + last_words)


WATCH_SECONDS = 0.04
Watch = Callable[[int], bool]
"""It is called that often with a running program's process id, until it returns False."""
KeepRunning = Callable[[], bool]
"""It is called as often while a front end runs. If it returns False, that is killed."""


class Run(Protocol):
    """Runs a program here, with `given` as its input, and returns what it printed. Raises `StepFailed`."""

    def __call__(
        self,
        arguments: Sequence[str],
        given: bytes = b"",
        watch: Watch | None = None,
        keep_running: KeepRunning | None = None,
    ) -> str: ...


class Files(NamedTuple):
    """A program's `source`, other `inputs` that its command names, and all that it writes: `outputs` or `waste`."""

    source: str
    outputs: Sequence[str]
    inputs: Sequence[str] = ()
    waste: Sequence[str] = ()


Send = Callable[[Sequence[str], Files, Watch | None, KeepRunning | None], str]
"""As `Run`, but on a farm unless that fails or is late."""


class Observed(Protocol):
    """The log of a program that a task starts itself, with these `variables` added to its environment."""

    variables: dict[str, str]

    def read(self, also_own: Sequence[str] = ()) -> Observation: ...


# Of so many cores, one more or less makes little difference.
MANY_CORES = 6


class Offer(NamedTuple):
    """What a running cicc could have if it were divided: so many `cores` of `all_cores`, as far as the memory goes.

    The `idle_cores` are free now, and the rest of the build keeps all busy for `others_seconds`. Before busy cores are
    spent, its kernels are taken to need `doubt` times as long again as they have had. `seconds_left` is 0 unless an
    earlier build has measured it. It takes about `fixed_seconds` whatever its kernels are.
    """

    task: int
    all_cores: int
    cores: int
    idle_cores: int
    others_seconds: float = 0.0
    doubt: float = 0.0
    seconds_left: float = 0.0
    fixed_seconds: float = 0.0


class Subtasks(Protocol):
    """A running task's way to add tasks to its graph. Any thread may use it."""

    def start(self, task: "Task") -> "Future[str]":
        """It waits for a core like any other, unless it is cancelled. Its messages or its failure go only here."""

    def listen(self, listener: Callable[[Offer], None]) -> None: ...
    def wait(self) -> None:
        """From now on the task itself needs no core and no memory."""


class TaskContext(NamedTuple):
    """What a task has while it runs. `environ` is that of its programs, and `observed` has what they have done.

    It calls `pass_on` when its load changes. A front end passes the seconds that it took over each header to
    `note_headers`, and asks `keep_running`. It can `send` only if it has one of a farm's slots. A program that it
    starts by itself is timed by `running`. `spelled` gives the path that a line marker's portable name stands for.
    `coloured` has what its programs would have printed to a terminal.
    """

    run: Run
    environ: Mapping[str, str]
    observed: Observation
    new_log: Callable[[Mapping[str, str]], Observed]
    threads: int = 1
    pass_on: Callable[[], None] = lambda: None
    note_headers: Callable[[Mapping[Included, float]], None] = lambda _: None
    subtasks: Subtasks | None = None
    keep_running: KeepRunning | None = None
    send: Send | None = None
    running: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    spelled: Callable[[str], str] = str
    coloured: list[str] = []  # noqa: RUF012

    def run_anywhere(self, arguments: Sequence[str], files: Files, watch: Watch | None = None) -> str:
        """For a heavy program, as long as it is to `keep_running`."""
        if self.send:
            return self.send(arguments, files, watch, self.keep_running)
        return self.run(arguments, watch=watch, keep_running=self.keep_running)


Work = Callable[[TaskContext], str]
"""What a task does instead of running one program. It returns its messages."""


class Load(str, enum.Enum):
    """What kind of work a task is. The pool predicts its time and memory from that. Light ones need no order."""

    LIGHT = "light"
    LOOK = "look for kept steps"
    WAITING = "wait for others"
    PREPROCESSOR = "preprocess"
    SHARED_START = "parse the shared start"
    HOST_FRONT_END = "cudafe++"
    DEVICE_FRONT_END = "cicc's front end"
    OPTIMISER = "cicc's optimiser"
    SURVEY = "list the kernels"
    ASSEMBLER = "ptxas"
    COMPRESSOR = "compress the fatbin"
    PRECOMPILER = "precompile the shared start"
    HOST_COMPILER = "host compile"
    WHOLE = "whole compile"

    @property
    def can_travel(self) -> bool:
        """Whether a farm can do such work."""
        front_ends = (Load.HOST_FRONT_END, Load.DEVICE_FRONT_END, Load.SURVEY)
        return self in (*front_ends, Load.ASSEMBLER, Load.COMPRESSOR, Load.HOST_COMPILER, Load.WHOLE)

    @property
    def later(self) -> "Load":
        """What it becomes once it has passed on."""
        return {Load.DEVICE_FRONT_END: Load.OPTIMISER, Load.LOOK: Load.WAITING}.get(self, self)


class EarlyOutput(NamedTuple):
    """An output that others may read while its task still runs, as soon as it ends with these bytes."""

    path: str
    ending: bytes

    def is_there(self) -> bool:
        try:
            with open(self.path, "rb") as stream:
                stream.seek(max(os.fstat(stream.fileno()).st_size - 2 * len(self.ending), 0))
                return stream.read().rstrip().endswith(self.ending)
        except OSError:
            return False


class Portion(NamedTuple):
    """The `share` of a cicc's kernels that its subtask of this `number` has, and the time that this should take.

    One that `is_spare` may well be in vain, so it gets only a core that nothing else can use.
    """

    number: int
    share: float
    seconds: float
    is_spare: bool = False


@dataclass(frozen=True, eq=False)
class Task:
    """A program with its `arguments`, or a function to `perform` instead, which returns its messages.

    It waits until each of its `inputs` that is among others' `outputs` has been made. `environ` is added to the
    compile's own. `member` is the position of the member that it serves, or None if it serves all. `arch` is
    the architecture that it works for, if there is one. One that `is_divisible` gets offers of more cores.
    """

    arguments: Sequence[str] = ()
    environ: Mapping[str, str] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    load: Load = Load.LIGHT
    member: int | None = None
    perform: Work | None = None
    early_output: EarlyOutput | None = None
    arch: str = ""
    is_divisible: bool = False
    portion: Portion | None = None

    def after(self, *outputs: str) -> "Task":
        return replace(self, inputs=[*self.inputs, *outputs])


@dataclass
class Product:
    """What a graph's tasks find out about one member, besides what its own tasks' programs are seen to do.

    `observed` is what a shared task has read for it alone. `inputs` are those of its cached steps, and the folders that
    it names. For a stand-in, `headers` has what each pass's text enters, by the pass's number. The host's pass is the
    first. Unless it `has_compiled`, it was rebuilt from cached steps, which may have been `cut_from` so many members.
    Its device code was made in so many `pieces` at most. `why_whole` is given if pieces were wanted in vain.
    """

    observed: Observation = field(default_factory=Observation)
    inputs: list[Inputs] = field(default_factory=list)
    headers: dict[int, list[str]] = field(default_factory=dict)
    reused_steps: int = 0
    has_compiled: bool = False
    cut_from: int = 1
    pieces: int = 1
    why_whole: str = ""
    # The root whose folder its module id depends on, if there is one.
    module_root: str = ""


class Graph(NamedTuple):
    """The tasks of one compile, in the order of their messages, and a product for each member."""

    tasks: Sequence[Task]
    products: Sequence[Product]
