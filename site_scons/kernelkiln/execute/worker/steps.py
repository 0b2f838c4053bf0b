"""Compiling by nvcc's own steps, in a better order than nvcc's."""

import os
import threading
from collections.abc import Callable
from functools import partial

from kernelkiln.execute.worker.depfile import read_inputs
from kernelkiln.execute.worker.dryrun import Steps, UnknownListing, parse_listing, value_of
from kernelkiln.execute.worker.front_end import SharedFrontEnd
from kernelkiln.execute.worker.order import Order
from kernelkiln.execute.worker.shell import Programs, StepFailed


def _beside(first: Callable[[], None], second: Callable[[], None]) -> None:
    failures: list[BaseException] = []

    def guarded() -> None:
        try:
            second()
        except BaseException as failure:
            failures.append(failure)

    thread = threading.Thread(target=guarded, daemon=True)
    thread.start()
    first()
    thread.join()
    if failures:
        raise failures[0]


def _adjust(steps: Steps, order: Order) -> list[str]:
    """Change the commands in place, and return the depfiles that they will write, the host pass's first.

    nvcc derives a module id from the source's absolute path, in the host front end, and the device pass waits for it.
    Given our own id, neither waits for the other, and the object is the same from any folder.
    """
    with open(value_of(steps.host_front_end, "--module_id_file_name"), "w") as stream:
        stream.write(order.module_id)
    depfiles = []
    for command in (steps.host_preprocess, steps.host_front_end, *steps.device):
        if "--gen_module_id_file" in command:
            command.remove("--gen_module_id_file")
        if "--orig_src_path_name" in command:
            command[command.index("--orig_src_path_name") + 1] = value_of(command, "--orig_src_file_name")
        if "-E" in command:
            depfiles.append(f"{command[-1]}.d")
            command[1:1] = ["-MD", "-MF", depfiles[-1], *order.host_flags]
    steps.host_compile[1:1] = order.host_flags
    return depfiles


def compile_in_steps(order: Order, programs: Programs) -> list[str] | None:
    """The files that were read, or None if this nvcc's listing is not understood and nothing was compiled."""
    try:
        steps = parse_listing(programs.output_of([*order.command, "--dryrun", "--keep", "--keep-dir", order.scratch]))
        host_depfile, *depfiles = _adjust(steps, order)
    except UnknownListing:
        return None
    programs.environ = programs.environ | steps.environ | order.environ
    candidate = SharedFrontEnd(steps, order, programs) if order.shared else None
    shared = candidate if candidate and candidate.applies else None

    def device() -> None:
        for command in steps.device:
            programs.run(command)

    def own_front_end() -> None:
        programs.run(steps.host_preprocess)
        programs.run(steps.host_front_end)
        depfiles.append(host_depfile)

    host = partial(shared.produce, wait=False) if shared else own_front_end
    if order.overlap or (shared and order.share_beside):
        _beside(device, host)
    else:
        host()
        device()
    borrowed = None
    if shared:
        shared.produce(wait=True)
        if (borrowed := shared.splice()) is None:
            own_front_end()
    try:
        programs.run(steps.host_compile)
    except StepFailed as failure:
        if borrowed is None or failure.status != 1 or os.path.basename(steps.host_compile[0]) in failure.output[-200:]:
            raise
        # Only the real front end's output may convict the user's code.
        own_front_end()
        programs.run(steps.host_compile)
    return sorted({*read_inputs(depfiles), *(borrowed or ())})
