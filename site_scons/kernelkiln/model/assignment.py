"""What the build asks of a worker, and what it answers. Each travels as one line of JSON."""

from collections.abc import Sequence
from typing import Any, NamedTuple

ANSWER_PREFIX = "kernelkiln-answer "
# A worker prints this line when the step with the highest memory peak is behind it.
PAST_PEAK_LINE = "kernelkiln-past-peak"
# What follows this line in generated code is plain C++, which lets units share the host front end's work.
PLAIN_TAIL_MARK = "struct kernelkiln_launchers_follow;"


class Source(NamedTuple):
    """One member of a unit. Generated code has its `text`, and lies at `path` when it is compiled alone.

    In a forked unit, each member has a `module_id` of its own.
    """

    label: str
    path: str
    text: str = ""
    module_id: str = ""


def member_object(scratch: str, position: int) -> str:
    """Where a forked unit leaves one member's object."""
    return f"{scratch}/{position}/unit.o"


class Assignment(NamedTuple):
    """One compile, or with `relay` a scheduler's client that starts another worker on that text.

    `command` is the compiler with its flags. Without `sources` it is whole, and runs as it stands.
    """

    command: Sequence[str]
    cwd: str
    scratch: str = ""
    output: str = ""
    sources: Sequence[Source] = ()
    # What generated sources start with, and the file that holds them all.
    preamble: str = ""
    unit_file: str = ""
    launcher: Sequence[str] = ()
    fallback: Sequence[str] = ()
    fallback_warning: str = ""
    nm: str = "nm"
    # Set for CUDA code. The worker then runs nvcc's steps itself, unless the command `runs_whole`.
    module_id: str = ""
    runs_whole: bool = False
    # A forked unit makes an object for each source. Without the library, its front ends share nothing.
    is_forked: bool = False
    fork_library: str = ""
    # Where workers leave the host passes' work on `preamble` for each other.
    shared_folder: str = ""
    share_beside: bool = False
    cores: int = 1
    may_split_ptxas: bool = False
    host_is_gcc: bool = True
    host_flags: Sequence[str] = ()
    library_folders: Sequence[str] = ()
    # The answer says whether the code names one of these folders, as `__FILE__` does.
    movable_folders: Sequence[str] = ()
    environ: dict[str, str] | None = None
    step_environ: dict[str, str] | None = None
    sample_with: Sequence[str] = ()
    relay: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Assignment":
        return cls(**fields)._replace(sources=[Source(*source) for source in fields["sources"]])


class MemberAnswer(NamedTuple):
    """One member of a forked unit, as if it had been compiled alone. The fields are those of an `Answer`."""

    log: str
    inputs: list[str]
    names_folder: bool
    work_seconds: float
    own_seconds: float


class Answer(NamedTuple):
    """How a compile went. `began_ns` is the file system's own time just before the compiler read anything.

    `work_seconds` is what the steps would take one after another, and `own_seconds` the part of it that optimises and
    assembles kernels, which no unit can share. `refusal` is set if the members may not be compiled together.
    """

    status: int
    log: str
    seconds: float
    work_seconds: float
    own_seconds: float
    cpu_seconds: float
    peak_bytes: int
    inputs: list[str]
    names_folder: bool
    began_ns: int
    host: str
    refusal: tuple[list[list[int]], str, str] | None
    members: list[MemberAnswer]
