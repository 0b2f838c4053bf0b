"""Running a compile's programs and keeping what they print."""

import os
import re
import subprocess


class StepFailed(Exception):
    def __init__(self, status: int, output: str) -> None:
        self.status, self.output = status, output


class Programs:
    def __init__(self, environ: dict[str, str]) -> None:
        self.environ = environ
        self.outputs: list[str] = []

    def output_of(self, command: list[str]) -> str:
        try:
            result = subprocess.run(
                command, env=self.environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        except OSError as error:
            raise StepFailed(127, f"cannot run {command[0]}: {error.strerror}\n") from None
        # An older jemalloc remarks on a setting that it does not know.
        output = re.sub(r"<jemalloc>: Invalid conf pair.*\n", "", result.stdout.decode(errors="replace"))
        if result.returncode < 0:
            output += f"{os.path.basename(command[0])} died due to signal {-result.returncode}\n"
        if result.returncode:
            raise StepFailed(result.returncode, output)
        return output

    def run(self, command: list[str]) -> None:
        output = self.output_of(command)
        # The host and device passes read the same text, and often say the same about it.
        if output not in self.outputs:
            self.outputs.append(output)
