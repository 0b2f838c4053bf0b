"""Running one program of a compile."""

import re
import subprocess
from collections.abc import Mapping, Sequence

from kernelkiln.model.task import WATCH_SECONDS, StepFailed, Watch


def _outputs(process: "subprocess.Popen[bytes]", given: bytes, watch: Watch | None) -> tuple[bytes, bytes]:
    while watch:
        try:
            return process.communicate(timeout=WATCH_SECONDS)
        except subprocess.TimeoutExpired:
            if not watch(process.pid):
                return process.communicate()
    return process.communicate(given)


def run_program(
    environ: Mapping[str, str],
    arguments: Sequence[str],
    given: bytes = b"",
    watch: Watch | None = None,
    stands_in: bool = False,
) -> str:
    """A step that `stands_in` fails if it prints to standard output, since only its messages are passed on.

    One that is watched is given nothing.
    """
    errors = subprocess.PIPE if stands_in else subprocess.STDOUT
    source = subprocess.DEVNULL if watch else subprocess.PIPE
    try:
        process = subprocess.Popen(arguments, env=environ, stdin=source, stdout=subprocess.PIPE, stderr=errors)
    except OSError as error:
        raise StepFailed(127, f"cannot run {arguments[0]}: {error.strerror}\n") from None
    printed, complaints = _outputs(process, given, watch)
    said = complaints.decode(errors="surrogateescape") if stands_in else printed.decode(errors="replace")
    # An older jemalloc remarks on a setting that it does not know.
    output = re.sub(r"<jemalloc>: Invalid conf pair.*\n", "", said)
    if process.returncode or (stands_in and printed):
        raise StepFailed.of(arguments[0], process.returncode or 1, output)
    return output
