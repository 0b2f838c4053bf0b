"""Running one program of a compile."""

import re
import subprocess
from collections.abc import Mapping, Sequence

from kernelkiln.model.action import StepFailed


def run_program(
    environ: Mapping[str, str], arguments: Sequence[str], given: bytes = b"", stands_in: bool = False
) -> str:
    """A step that `stands_in` fails if it prints to standard output, since only its messages are passed on."""
    errors = subprocess.PIPE if stands_in else subprocess.STDOUT
    try:
        result = subprocess.run(arguments, env=environ, input=given, stdout=subprocess.PIPE, stderr=errors)
    except OSError as error:
        raise StepFailed(127, f"cannot run {arguments[0]}: {error.strerror}\n") from None
    said = result.stderr.decode(errors="surrogateescape") if stands_in else result.stdout.decode(errors="replace")
    # An older jemalloc remarks on a setting that it does not know.
    output = re.sub(r"<jemalloc>: Invalid conf pair.*\n", "", said)
    if result.returncode or (stands_in and result.stdout):
        raise StepFailed.of(arguments[0], result.returncode or 1, output)
    return output
