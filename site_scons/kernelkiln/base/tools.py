"""Running a short helper program, and remembering what it said."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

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
        self._known: dict[str, tuple[Any, dict[str, object]]] = {}

    def recall(self, question: object, kind: type[T], ask: Callable[[], tuple[T, Iterable[str]]]) -> T:
        if self._folder is None:
            return ask()[0]
        name = f"{digest(os.uname().nodename, question)}.json"
        with contextlib.suppress(KeyError, AttributeError, msgspec.ValidationError):
            if name not in self._known:
                saved = read_state(self._folder / name, PROBE_FORMAT)
                self._known[name] = msgspec.convert(saved["answer"], kind), saved["watched"]
            known, stamps = self._known[name]
            if all(stamp(file) == seen for file, seen in stamps.items()):
                return cast(T, known)
        answer, watched = ask()
        stamps = {file: stamp(file) for file in watched}
        self._known[name] = answer, stamps
        with contextlib.suppress(OSError):
            write_state(self._folder / name, PROBE_FORMAT, answer=msgspec.to_builtins(answer), watched=stamps)
        return answer
