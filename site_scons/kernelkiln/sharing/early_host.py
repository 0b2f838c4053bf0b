"""The host compile on an idle core, while the kernels are still being optimised and assembled.

The host compiler needs the device code only as numbers that it copies into its assembly. So it is given an empty
fatbin and stops before the assembler, and the real numbers are put in afterwards. The object is the same.
"""

import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelkiln.compilers.nvcc.listing import Steps
from kernelkiln.sharing.programs import Cores, Programs, StepFailed

# Kernels that are done sooner than this after the front ends leave nothing to gain.
PATIENCE_SECONDS = 1
_END_OF_STUB = b"#pragma GCC diagnostic pop"
_EMBEDDED = "--embedded-fatbin="
_NUMBERS_IN_C = re.compile(rb'(?<="fatbinData:\\n"\n)(?:"\.quad [^"]*"\n)+')
_NUMBERS_IN_ASSEMBLY = re.compile(rb"(?<=\nfatbinData:\n)(?:\.quad .*\n)+")
# Under other flags, such as -g and -flto, the fatbin's size or the output's name may reach the object.
_HARMLESS_FLAG = re.compile(
    r"[^-@].*|-[cox]|-[DUIO].*|-W(?![ap],).*|-w|-m.*|-i(system|quote|dirafter|nclude).*|-std=.*|-pthread|-pipe"
    r"|-pedantic.*|--param=ggc-.*|-f(PIC|pic|PIE|pie|openmp|permissive|(function|data)-sections)"
    r"|-f(no-)?(strict-aliasing|exceptions|rtti|omit-frame-pointer|gnu-unique|plt|fast-math|stack-protector.*)"
    r"|-f(visibility|diagnostics-color|template-|constexpr-|(file|macro|debug)-prefix-map).*"
)


def _shape(fatbin_source: bytes) -> bytes:
    """All of a fatbin's C file that does not come from the device code."""
    return re.sub(rb"fatbinData\[\d+\]", b"fatbinData[]", _NUMBERS_IN_C.sub(b"", fatbin_source))


class EarlyHostCompile:
    """One translation unit's. Nothing depends on it: where `finish` says no, the host compile runs as nvcc runs it.

    `command` is the host compiler's, and must be GCC's.
    """

    def __init__(self, steps: Steps, command: Sequence[str], programs: Programs, cores: Cores) -> None:
        self._steps, self._command, self._programs, self._cores = steps, command, programs, cores
        self._stubs = [Path(chain[0].value_of("--stub_file_name")) for chain in steps.devices]
        self._object = steps.closing[-1].output
        self._assembly = Path(steps.host_front_end.output).with_suffix(".s")
        self._too_late, self._compiling = threading.Event(), threading.Lock()
        self._messages: str | None = None
        self._inputs: list[bytes] = []

    @property
    def _fatbin_source(self) -> Path:
        return Path(next(w for w in self._steps.closing[0].command if w.startswith(_EMBEDDED)).removeprefix(_EMBEDDED))

    def _stubs_are_whole(self) -> bool:
        return all(stub.exists() and stub.read_bytes().rstrip().endswith(_END_OF_STUB) for stub in self._stubs)

    def _read_inputs(self) -> list[bytes]:
        """Its inputs that other steps may still be writing."""
        return [*(stub.read_bytes() for stub in self._stubs), _shape(self._fatbin_source.read_bytes())]

    def start(self) -> None:
        """Call it when all front ends have ended."""
        joins = self._steps.closing[:-1]
        is_known = len(joins) == 1 and any(word.startswith(_EMBEDDED) for word in joins[0].command)
        if is_known and all(map(_HARMLESS_FLAG.fullmatch, self._command[1:])):
            threading.Thread(target=self._compile_on_idle_core, daemon=True).start()

    def _compile_on_idle_core(self) -> None:
        while not self._too_late.wait(PATIENCE_SECONDS) and not self._stubs_are_whole():
            pass
        if self._too_late.is_set():
            return
        self._cores.take()
        try:
            with self._compiling:
                if not self._too_late.is_set():
                    self._compile()
        except (StepFailed, OSError):
            # The ordinary host compile will say what is wrong.
            pass
        finally:
            self._cores.give_back()

    def _compile(self) -> None:
        self._programs.output_of([word for word in self._steps.closing[0].command if not word.startswith("--image")])
        self._inputs = self._read_inputs()
        command = self._command_with({"-c": "-S", self._object: str(self._assembly)})
        self._messages = self._programs.output_of(command)

    def _command_with(self, changes: Mapping[str, str]) -> list[str]:
        return [self._command[0], *(changes.get(word, word) for word in self._command[1:])]

    def do_not_start(self) -> None:
        self._too_late.set()

    def wait(self) -> None:
        """Afterwards it touches no file until `finish`."""
        self.do_not_start()
        with self._compiling:
            pass

    def finish(self) -> bool:
        """Make the object, once the real fatbin is there. False if the early compile is of no use."""
        if self._messages is None or self._read_inputs() != self._inputs:
            return False
        numbers = _NUMBERS_IN_C.findall(self._fatbin_source.read_bytes())
        parts = _NUMBERS_IN_ASSEMBLY.split(self._assembly.read_bytes())
        if len(numbers) != 1 or len(parts) != 2:
            return False
        self._assembly.write_bytes(numbers[0].replace(b'\\n"', b"").replace(b'"', b"").join(parts))
        command = self._command_with({"c++": "assembler", self._steps.host_front_end.output: str(self._assembly)})
        try:
            self._programs.keep(self._messages + self._programs.output_of(command))
        except StepFailed:
            return False
        return True
