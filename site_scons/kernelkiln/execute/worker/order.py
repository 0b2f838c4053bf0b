"""What the build asks of a worker, and what it answers. Each travels as one line of JSON."""

from typing import NamedTuple

ANSWER_PREFIX = "kernelkiln-answer "


class Order(NamedTuple):
    """Run `command` in `cwd`, with temporary files in `scratch`.

    With a `module_id`, the command is nvcc's and the worker runs its steps itself. `shared` is then a folder where
    workers leave the host front end's output for the code before `mark`, and `overlap` lets the host and device
    passes run side by side. Its steps get `environ`, and those of the host compiler `host_flags` too. With `relay`,
    the command is a scheduler's client that starts another worker on that text.
    """

    command: list[str]
    cwd: str
    scratch: str = ""
    depfile: str = ""
    module_id: str = ""
    shared: str = ""
    mark: str = ""
    overlap: bool = False
    share_beside: bool = False
    host_flags: list[str] = []  # noqa: RUF012
    environ: dict[str, str] = {}  # noqa: RUF012
    sample_with: list[str] = []  # noqa: RUF012
    relay: str = ""


class Answer(NamedTuple):
    """`began_ns` is the file system's own time just before the compiler read anything."""

    status: int
    log: str
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    inputs: list[str]
    began_ns: int
    host: str
