"""One compile: the check that its members may share it, and nvcc's own steps in a better order than nvcc's."""

import functools
import os
import re
from collections.abc import Callable

from kernelkiln.compilers.gcc.depfile import read_inputs
from kernelkiln.compilers.nvcc.listing import Action, Listing, Steps
from kernelkiln.model.assignment import Assignment
from kernelkiln.sharing.early_host import EarlyHostCompile
from kernelkiln.sharing.front_end import SharedFrontEnd
from kernelkiln.sharing.fusing.check import all_alone, check_unit
from kernelkiln.sharing.fusing.headers import Headers
from kernelkiln.sharing.fusing.symbols import Accounted
from kernelkiln.sharing.fusing.tokens import Unreadable
from kernelkiln.sharing.passes import (
    Countdown,
    Passes,
    ask_for_listing,
    module_id_for_code,
    names_a_folder,
    use_module_id,
)
from kernelkiln.sharing.preprocess import Apart, Preprocessor, Text
from kernelkiln.sharing.programs import Cores, Programs, StepFailed


class Compile:
    """One assignment. `run` finds its `inputs`, and sets `read_ns` if another unit read some of them earlier."""

    def __init__(self, assignment: Assignment, programs: Programs, cores: Cores, past_peak: Callable[[], None]) -> None:
        self._assignment, self._programs, self._cores, self._past_peak = assignment, programs, cores, past_peak
        self._fused = len(assignment.sources) > 1
        self._accounted: Accounted | None = None
        self.inputs: set[str] = set()
        self.read_ns: int | None = None
        self.names_folder = False
        self.own_seconds = 0.0

    @property
    def _command(self) -> list[str]:
        assignment = self._assignment
        return [*assignment.command, "-c", assignment.unit_file or assignment.sources[0].path, "-o", assignment.output]

    def run(self) -> None:
        """Raises `StepFailed` if a program fails, and `Apart` if the members may not share the unit."""
        assignment = self._assignment
        try:
            self._compile()
        except StepFailed as failure:
            if not assignment.fallback or not re.search(r"\berror\b", failure.output) or failure.status not in (1, 2):
                raise
            self._cores.wait_until_idle()
            self._assignment = assignment._replace(command=assignment.fallback, shared_folder="")
            self._programs.outputs.clear()
            try:
                self._compile()
            except StepFailed:
                raise failure from None
            self._programs.keep(f"{assignment.sources[0].label}:1: warning: {assignment.fallback_warning}\n")

    def _compile(self) -> None:
        assignment = self._assignment
        if not assignment.sources:
            self._programs.run(assignment.command)
            return
        listing = None
        if assignment.module_id and (self._fused or not assignment.runs_whole):
            listing = ask_for_listing(self._command, assignment.scratch, self._programs)
        steps = listing.steps if listing and not assignment.runs_whole else None
        if self._fused and (listing is None or (steps is None and not assignment.unit_file)):
            raise Apart(
                all_alone(len(assignment.sources), "nvcc must run these steps itself, so they cannot be checked")
            )
        if listing and steps:
            self._programs.environ = self._programs.environ | listing.environ | (assignment.step_environ or {})
            use_module_id(steps, assignment.module_id)
            shared = self._preprocess(listing, steps)
            # Generated code is in its id already.
            if not assignment.unit_file:
                use_module_id(steps, module_id_for_code(assignment.module_id, listing))
            self._run_steps(steps, shared)
        else:
            if listing and self._fused:
                self._preprocess(listing, None)
            self._run_whole()
        if self._accounted:
            self._check_object(self._accounted)

    def _run_whole(self) -> None:
        assignment = self._assignment
        depfile = os.path.join(assignment.scratch, "unit.d")
        self._programs.run([*assignment.launcher, *self._command, "-MD", "-MF", depfile])
        self.inputs.update(read_inputs([depfile]))
        self.names_folder = bool(assignment.movable_folders)

    def _preprocess(self, listing: Listing, steps: Steps | None) -> SharedFrontEnd | None:
        """Write each pass's input, and judge the unit. Returns the shared front end, if the host pass may use it."""
        assignment = self._assignment
        host = listing.preprocessors[0]
        shared = None
        if steps and assignment.shared_folder:
            shared = SharedFrontEnd(host, steps.host_front_end, assignment, self._programs)
        preprocessor = Preprocessor(assignment, self._programs)
        texts: dict[str, Text] = {}

        def one_pass(action: Action) -> None:
            if shared and action is host and (found := shared.text(preprocessor)):
                texts[action.output], self.read_ns = found
            elif self._fused:
                texts[action.output] = preprocessor.text(action)
            else:
                self.inputs.update(preprocessor.single(action))

        try:
            self._cores.run_all([functools.partial(one_pass, action) for action in reversed(listing.preprocessors)])
        finally:
            preprocessor.clean_up()
        for path, text in texts.items():
            text.write(path)
            self.inputs.update(text.inputs)
        self.names_folder = names_a_folder(listing, assignment.movable_folders)
        if steps is None and preprocessor.took_long_way:
            raise Apart(
                all_alone(len(assignment.sources), "their macros cannot be kept apart when nvcc runs the steps")
            )
        passes = [texts[action.output] for action in listing.preprocessors if action.output in texts]
        try:
            headers = [Headers(text.shared, assignment.library_folders) for text in passes]
        except Unreadable:
            if self._fused:
                raise Apart(all_alone(len(assignment.sources), "the headers' brackets do not match")) from None
            return None
        if self._fused:
            labels = [source.label for source in assignment.sources]
            bodies = [text.bodies for text in passes]
            refusal, self._accounted = check_unit(labels, list(zip(headers, bodies, strict=True)))
            if refusal:
                raise Apart(refusal)
        usable = shared and passes and not preprocessor.took_long_way and shared.may_splice(passes[0], headers[0])
        return shared if usable else None

    def _run_steps(self, steps: Steps, shared: SharedFrontEnd | None) -> None:
        programs, assignment = self._programs, self._assignment
        passes = Passes(assignment, programs, self._cores)
        early_host = EarlyHostCompile(steps, passes.host_command(steps), programs, self._cores)

        def front_ends_ended() -> None:
            self._past_peak()
            if assignment.host_is_gcc and not shared:
                early_host.start()

        front_end_ended = Countdown(len(steps.devices) + 1, front_ends_ended)
        device_ended = Countdown(len(steps.devices), early_host.do_not_start)

        def host() -> None:
            if shared:
                shared.produce(wait=False)
            else:
                programs.run(steps.host_front_end.command)
            front_end_ended()

        def device(chain: list[Action]) -> None:
            passes.device(chain, lambda: programs.run(chain[0].command), front_end_ended)
            device_ended()

        devices = [functools.partial(device, chain) for chain in steps.devices]
        try:
            if shared and assignment.share_beside:
                # Other units wait for this front end, so it takes no turn behind this unit's own work.
                self._cores.run_all(devices, beside=[host])
            else:
                self._cores.run_all([host, *devices])
        finally:
            early_host.wait()
        self.own_seconds = passes.own_seconds
        spliced = shared is not None and shared.finish()
        passes.join_device_code(steps)
        if early_host.finish():
            return
        try:
            passes.compile_host_code(steps)
        except StepFailed as failure:
            if not spliced or failure.status != 1 or steps.closing[-1].program in failure.output[-200:]:
                raise
            # Only the real front end's output may convict the user's code.
            programs.run(steps.host_front_end.command)
            passes.compile_host_code(steps)

    def _check_object(self, accounted: Accounted) -> None:
        listing = self._programs.output_of([self._assignment.nm, "--format=sysv", self._assignment.output])
        if symbol := accounted.shared_symbol(listing):
            what = "type" if symbol.startswith("_ZTI") else "static variable"
            raise Apart(all_alone(len(self._assignment.sources), f"they would share the {what} {symbol[:120]}"))
