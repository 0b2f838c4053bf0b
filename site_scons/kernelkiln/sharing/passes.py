"""The steps of one translation unit after its preprocessing."""

import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Sequence

from kernelkiln.compilers.nvcc.listing import Action, Listing, Steps, UnknownListing, parse_listing
from kernelkiln.model.assignment import Assignment
from kernelkiln.sharing.preprocess import read_bytes_as_text
from kernelkiln.sharing.programs import Cores, Programs

# Below this much PTX, ptxas ends before more threads would pay.
SPLIT_PTX_BYTES = 2**20
MAX_PTXAS_THREADS = 8
POLL_SECONDS = 0.2


def ask_for_listing(command: Sequence[str], folder: str, programs: Programs) -> Listing | None:
    """What nvcc would run, with its files in `folder`. None if that is not understood."""
    try:
        said = programs.output_of([*command, "--dryrun", "--keep", "--keep-dir", folder])
        listing = parse_listing(said)
    except UnknownListing:
        return None
    programs.keep("".join(re.findall(r"^nvcc warning.*\n", said, re.MULTILINE)))
    return listing


def _code_of(preprocessor: Action) -> str:
    """What it wrote, without the line markers, which name this machine's folders."""
    return re.sub(r'\n# \d+ "[^\n]*', "", "\n" + read_bytes_as_text(preprocessor.output))


def module_id_for_code(module_id: str, listing: Listing) -> str:
    """The id, with its last digits taken from the code. Files of one name in two projects may meet in one program."""
    code_digest = hashlib.sha256((module_id + _code_of(listing.preprocessors[0])).encode("latin-1")).hexdigest()
    return re.sub(r"[0-9a-f]{8}$", code_digest[:8], module_id)


def use_module_id(steps: Steps, module_id: str) -> None:
    """nvcc derives an id from the source's absolute path, in the host front end, and the device passes wait for it.

    Given our own, no pass waits for another, and the object is the same from any folder.
    """
    with open(steps.host_front_end.value_of("--module_id_file_name"), "w") as stream:
        stream.write(module_id)
    for action in (steps.host_front_end, *(chain[0] for chain in steps.devices)):
        command = action.command
        if "--gen_module_id_file" in command:
            command.remove("--gen_module_id_file")
        if "--orig_src_path_name" in command:
            command[command.index("--orig_src_path_name") + 1] = action.value_of("--orig_src_file_name")


def names_a_folder(listing: Listing, folders: Sequence[str]) -> bool:
    """Whether the preprocessed code, outside its line markers, names one of the folders."""
    if not folders:
        return False
    pattern = "|".join(re.escape(os.fsencode(folder).decode("latin-1")) for folder in folders)
    return any(re.search(pattern, _code_of(action)) for action in listing.preprocessors)


class Countdown:
    """Calls `at_zero` when it has been called so many times, from any threads."""

    def __init__(self, times: int, at_zero: Callable[[], None]) -> None:
        self._left, self._at_zero, self._lock = times, at_zero, threading.Lock()

    def __call__(self) -> None:
        with self._lock:
            self._left -= 1
            if not self._left:
                self._at_zero()


class Passes:
    """Runs them. `own_seconds` is the time that went into optimising and assembling kernels."""

    def __init__(self, assignment: Assignment, programs: Programs, cores: Cores) -> None:
        self._assignment, self._programs, self._cores = assignment, programs, cores
        self.own_seconds = 0.0

    def _watch_cicc(self, action: Action, run: Callable[[], None], front_end_ended: Callable[[], None]) -> None:
        """Its front end holds the memory peak, and ends by writing the host's stub. Its optimiser follows."""
        stub, ended, optimising_since = action.value_of("--stub_file_name"), threading.Event(), []

        def watch() -> None:
            while not ended.wait(POLL_SECONDS) and not (os.path.exists(stub) and os.path.getsize(stub)):
                pass
            optimising_since.append(time.monotonic())
            front_end_ended()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            run()
        finally:
            ended.set()
            watcher.join()
        self.own_seconds += time.monotonic() - optimising_since[0]

    def device(self, chain: list[Action], run_cicc: Callable[[], None], front_end_ended: Callable[[], None]) -> None:
        cicc, *assemblers = chain
        self._watch_cicc(cicc, run_cicc, front_end_ended)
        for action in assemblers:
            threads = min(1 + self._cores.idle, MAX_PTXAS_THREADS)
            large = self._assignment.may_split_ptxas and os.path.getsize(cicc.output) > SPLIT_PTX_BYTES
            split = threads > 1 and large and not any("split-compile" in word for word in action.command)
            began = time.monotonic()
            self._programs.run([*action.command, f"--split-compile={threads}"] if split else action.command)
            self.own_seconds += time.monotonic() - began

    def join_device_code(self, steps: Steps) -> None:
        for action in steps.closing[:-1]:
            self._programs.run(action.command)

    def host_command(self, steps: Steps) -> list[str]:
        compiler, *flags = steps.closing[-1].command
        return [compiler, *self._assignment.host_flags, *flags]

    def compile_host_code(self, steps: Steps) -> None:
        self._programs.run(self.host_command(steps))
