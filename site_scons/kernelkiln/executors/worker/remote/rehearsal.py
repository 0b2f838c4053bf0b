"""What a program will probably need on a farm, from quick runs of it here.

A guess that is too small costs another try, and never a wrong result: the audit decides.
"""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from kernelkiln.cache.observer import Observer
from kernelkiln.executors.worker.programs import run_program
from kernelkiln.executors.worker.remote.view import NotPortable
from kernelkiln.model.observation import Observation, Seen
from kernelkiln.model.task import Files, StepFailed
from kernelkiln.sharing.precompiled import files_named_in

NVIDIAS_PROGRAMS = ("cudafe++", "cicc", "ptxas", "fatbinary")
_FILE_OF_PTX = re.compile(rb'\n\s*\.file\s+\d+\s+"([^"\n]*)"')
# clang does not say what flags such a file holds.
_FOR_THIS_PROCESSOR = re.compile(r"=native\b|^Configuration file: ", re.MULTILINE)


def _without_outputs(command: Sequence[str]) -> list[str]:
    with_value = ("-o", "-MF", "-MT", "-MQ")
    pairs = zip(["", *command], command, strict=False)
    return [word for before, word in pairs if before not in with_value and word not in (*with_value, "-MD", "-MMD")]


class Rehearsals:
    """Those of one worker. Any thread may use it."""

    def __init__(self, observer_library: str) -> None:
        self._library, self._lock = observer_library, threading.Lock()
        self._of_tools: dict[tuple[str, ...], tuple[Observation, str]] = {}

    def _observe(self, command: Sequence[str], environ: Mapping[str, str], folder: str) -> tuple[Observation, str]:
        """The compile's own files count here, since they must travel too. A failure shows again in the real run."""
        observed, said, observer = Observation(), "", Observer(self._library, folder, os.getcwd(), [folder])
        with observer.observing(command[0], environ, observed) as variables, contextlib.suppress(StepFailed):
            said = run_program(variables, command)
        return observed, said

    def _once(self, key: Sequence[str], observe: Callable[[], tuple[Observation, str]]) -> tuple[Observation, str]:
        with self._lock:
            if tuple(key) not in self._of_tools:
                self._of_tools[tuple(key)] = observe()
            return self._of_tools[tuple(key)]

    def _of_nvidias(self, command: Sequence[str], files: Files, environ: Mapping[str, str], folder: str) -> Observation:
        """ptxas also looks at the sources of a line table, and cicc reads those that it quotes."""
        observed, asking = Observation(), [command[0], "--version"]
        observed.add(self._once(asking, lambda: self._observe(asking, environ, folder))[0])
        if os.path.basename(command[0]) == "ptxas":
            named = _FILE_OF_PTX.findall(Path(files.source).read_bytes())
            observed.seen.update((Seen.FOUND, os.fsdecode(path)) for path in named)
        elif any(word.endswith("-show-src") for word in command):
            quoted = files_named_in(Path(files.source).read_bytes())
            observed.seen.update((Seen.READ, os.fsdecode(name[1:-1])) for name in quoted)
        return observed

    def _of_host_compiler(
        self, command: Sequence[str], files: Files, environ: Mapping[str, str], folder: str
    ) -> Observation:
        """Its preprocessor shows the headers and the compiler proper, and an empty file the assembler."""
        words, nothing = _without_outputs(command), f"{folder}/nothing.s"
        flags = [word for word in words if word != files.source]
        Path(nothing).touch()
        assembling = [*flags, "-w", "-v", "-x", "assembler", nothing, "-o", f"{folder}/nothing.o"]
        tools, said = self._once(flags, lambda: self._observe(assembling, environ, folder))
        observed, _ = self._observe([*words, "-w", "-M", "-o", f"{folder}/nothing.d"], environ, folder)
        observed.add(tools)
        variables = (environ.get(name, "") for name in observed.names(Seen.VARIABLE))
        if _FOR_THIS_PROCESSOR.search("\n".join([*command, said, *variables])):
            raise NotPortable("its flags may name this machine's own processor")
        # The C library finds and loads these modules by itself.
        if any("/gconv/" in path for path in observed.names(Seen.LIBRARY)):
            raise NotPortable("it converts between character sets")
        return observed

    def of(self, command: Sequence[str], files: Files, environ: Mapping[str, str], folder: str) -> Observation:
        """`folder` is for its own files. Raises `NotPortable`."""
        if os.path.basename(command[0]) == "nvcc":
            raise NotPortable("its steps cannot be run separately")
        if os.path.basename(command[0]) in NVIDIAS_PROGRAMS:
            observed = self._of_nvidias(command, files, environ, folder)
        else:
            observed = self._of_host_compiler(command, files, environ, folder)
        if observed.flaw:
            raise NotPortable(observed.flaw)
        if scripts := observed.names(Seen.SCRIPT):
            raise NotPortable(f"it goes through the script {min(scripts)}")
        return observed
