"""Running a short helper program, and remembering what it said."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest, read_state, stamp, write_state

T = TypeVar("T")
Notify = Callable[[str], None]
PROBE_FORMAT = 1


def run_tool(
    command: Sequence[str | Path], environ: Mapping[str, str] | None = None, cwd: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Run to the end in the C locale. `stdout` holds both streams."""
    try:
        return subprocess.run(
            [str(word) for word in command],
            env={**(os.environ if environ is None else environ), "LC_ALL": "C"},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise KilnError(f"cannot run {command[0]}: {error.strerror}") from None


def tool_output(
    command: Sequence[str | Path], environ: Mapping[str, str] | None = None, cwd: Path | None = None
) -> str:
    result = run_tool(command, environ, cwd)
    if result.returncode:
        words = " ".join(str(word) for word in command[:4])
        raise KilnError(f"`{words}` failed with status {result.returncode}:\n{result.stdout.strip()[-2000:]}")
    return result.stdout


class Probes:
    """Answers of slow questions about programs, each valid until a file that it watches changes."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def recall(self, question: object, kind: type[T], ask: Callable[[], tuple[T, Iterable[str]]]) -> T:
        if self._folder is None:
            return ask()[0]
        path = self._folder / f"{digest(os.uname().nodename, question)}.json"
        saved = read_state(path, PROBE_FORMAT)
        with contextlib.suppress(KeyError, AttributeError, msgspec.ValidationError):
            if all(stamp(file) == seen for file, seen in saved["watched"].items()):
                return msgspec.convert(saved["answer"], kind)
        answer, watched = ask()
        with contextlib.suppress(OSError):
            stamps = {file: stamp(file) for file in watched}
            write_state(path, PROBE_FORMAT, answer=msgspec.to_builtins(answer), watched=stamps)
        return answer
