"""The process that launches candidates. One that hangs or crashes takes only this process with it."""

import ctypes
import importlib
import os
import runpy
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy

from kernelkiln.frontends.manifest.launchers import THREW_STATUS
from kernelkiln.tuning import elements
from kernelkiln.tuning.elements import Array
from kernelkiln.tuning.gpu import DriverError, GpuContext
from kernelkiln.tuning.protocol import Check, Prepare, TrialReply, decode_request

_SET_PARENT_DEATH_SIGNAL = 1


class _Bench:
    """One shape's tensors on the GPU, and the results that have been seen for it."""

    def __init__(self, gpu: GpuContext, task: Prepare) -> None:
        self._gpu, self._task = gpu, task
        if task.needs_torch:
            importlib.import_module("torch")
        self._library = ctypes.CDLL(task.path)
        self._written = {name: spec for name, spec in task.tensors.items() if spec.written}
        hooks = runpy.run_path(task.reference) if task.reference else {}
        if task.reference and not {"reference", "inputs"} & hooks.keys():
            raise ValueError("it defines neither reference() nor inputs()")
        stored = self._inputs(hooks.get("inputs"))
        self._addresses = {name: gpu.allocate(array.nbytes) for name, array in stored.items()}
        self._originals = {name: gpu.allocate(array.nbytes) for name, array in stored.items()}
        self._sizes = {name: array.nbytes for name, array in stored.items()}
        for name, array in stored.items():
            gpu.upload(self._originals[name], array)
        self._outputs = {name: stored[name] for name in self._written}
        self._verdicts: list[tuple[list[Array], TrialReply]] = []
        self.has_reference = "reference" in hooks
        self._results = [self._reference(hooks["reference"], stored)] if self.has_reference else []
        while (path := self._result_path()).exists():
            self._results.append(list(numpy.load(path).values()))

    def _result_path(self) -> Path:
        return Path(self._task.scratch, f"{len(self._results)}.npz")

    def _inputs(self, hook: Callable[..., dict[str, Any]] | None) -> dict[str, Array]:
        chance, tensors = numpy.random.default_rng(0), self._task.tensors
        stored = {name: elements.random(chance, spec.shape, spec.element) for name, spec in tensors.items()}
        for name, given in (hook(**self._task.values) if hook else {}).items():
            if name not in tensors:
                raise ValueError(f"inputs() gives '{name}', and the tensors are {', '.join(tensors)}")
            stored[name] = elements.encode(numpy.broadcast_to(given, tensors[name].shape), tensors[name].element)
        return stored

    def _reference(self, hook: Callable[..., Any], stored: dict[str, Array]) -> list[Array]:
        tensors = {name: elements.decode(array, self._task.tensors[name].element) for name, array in stored.items()}
        given = hook(**tensors, **self._task.values)
        results = [numpy.array(result) for result in (given if len(self._written) > 1 else [given])]
        if [result.shape for result in results] != [spec.shape for spec in self._written.values()]:
            raise ValueError(f"reference() must return arrays shaped like {', '.join(self._written)}")
        return results

    def close(self) -> None:
        for address in (*self._addresses.values(), *self._originals.values()):
            self._gpu.free(address)

    def _last_error(self) -> str:
        function = getattr(self._library, f"{self._task.library}_last_error")
        function.restype = ctypes.c_char_p
        return str(function().decode(errors="replace"))

    def _launch_of(self, instance: str) -> Callable[[], int]:
        found = (ctypes.c_void_p * 2)()
        if getattr(self._library, f"{self._task.library}_find")(instance.encode(), 0, found):
            raise DriverError(self._last_error())
        arguments: list[Any] = []
        for name, kind, bits in self._task.params:
            if kind == "integer":
                arguments.append(ctypes.c_int64(int(self._task.values[name])))
            elif kind == "real":
                arguments.append((ctypes.c_float if bits == 32 else ctypes.c_double)(float(self._task.values[name])))
            else:
                arguments.append(self._addresses.get(name, ctypes.c_void_p()))
        launcher = ctypes.CFUNCTYPE(ctypes.c_int, *map(type, arguments))(found[0] or 0)
        return lambda: int(launcher(*arguments))

    def check(self, instance: str) -> TrialReply:
        """Every tensor is set anew, so what an earlier candidate wrote counts for nothing."""
        for name, size_bytes in self._sizes.items():
            self._gpu.copy(self._addresses[name], self._originals[name], size_bytes)
        status = self._launch_of(instance)()
        self._gpu.wait()
        if status:
            return TrialReply(refusal=self._last_error() if status == THREW_STATUS else f"it returned status {status}")
        for name, array in self._outputs.items():
            self._gpu.download(array, self._addresses[name])
        outputs = list(self._outputs.values())
        # Most candidates give the same bits, and comparing those is cheap.
        for earlier, verdict in self._verdicts:
            if all(map(numpy.array_equal, earlier, outputs)):
                return verdict
        outputs = [array.copy() for array in outputs]
        self._verdicts = [*self._verdicts[-2:], (outputs, self._judge(outputs))]
        return self._verdicts[-1][1]

    def _judge(self, outputs: list[Array]) -> TrialReply:
        kinds = [spec.element for spec in self._written.values()]
        result = list(map(elements.decode, outputs, kinds))
        bounds = [elements.max_error(kind) if self._task.max_error is None else self._task.max_error for kind in kinds]
        first_error = 0.0
        for number, known in enumerate(self._results):
            errors = list(map(elements.error_share, result, known))
            first_error = first_error if number else min(max(errors), 1e30)
            if all(error <= bound for error, bound in zip(errors, bounds, strict=True)):
                return TrialReply(result=number, error=first_error)
        if self.has_reference:
            return TrialReply(result=1, error=first_error)
        numpy.savez(self._result_path(), *result)
        self._results.append(result)
        return TrialReply(result=len(self._results) - 1, error=first_error)

    def time(self, instance: str, repeats: int) -> TrialReply:
        return TrialReply(microseconds=self._gpu.microseconds(self._launch_of(instance), repeats))


def main() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    # What launchers and references print must not reach the replies.
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    gpu, bench = None, None
    for line in sys.stdin.buffer:
        request = decode_request(line)
        try:
            if isinstance(request, Prepare):
                gpu = gpu or GpuContext()
                if bench:
                    bench.close()
                bench = _Bench(gpu, request)
                reply = TrialReply(has_reference=bench.has_reference)
            else:
                assert bench
                name = request.instance
                reply = bench.check(name) if isinstance(request, Check) else bench.time(name, request.repeats)
        except Exception as error:
            reply = TrialReply(
                fault=str(error) if isinstance(error, DriverError) else f"{type(error).__name__}: {error}"
            )
        replies.write(msgspec.json.encode(reply) + b"\n")
        if reply.fault:
            return


if __name__ == "__main__":
    main()
