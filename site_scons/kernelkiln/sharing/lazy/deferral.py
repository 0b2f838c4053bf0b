"""The steps that make a member's object lazy. ptxas gets no kernel, and the object gets cicc's input."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelkiln.compilers.gcc.objects import UnknownObject
from kernelkiln.compilers.nvcc.listing import Listing, Step
from kernelkiln.compilers.nvcc.ptx import Module, UnknownPtx
from kernelkiln.model.arch import GPU_NUMBERS, best_for, named
from kernelkiln.model.lazy import DevicePass, Laziness, LazyFile
from kernelkiln.model.task import StepFailed
from kernelkiln.sharing.lazy.embedding import with_records
from kernelkiln.sharing.lazy.guards import UNREGISTERED, key_in
from kernelkiln.sharing.lazy.records import Kind, Record, chunk_record, chunks_of, file_record
from kernelkiln.sharing.preprocess import read_bytes_as_text, write_text_as_bytes
from kernelkiln.sharing.reuse.texts import Text

NO_PASS = 255


def not_deferred(why: object) -> StepFailed:
    """nvcc then compiles the file itself."""
    return StepFailed(1, f"its kernels cannot be deferred: {why}\n")


def _module_in(path: str) -> Module:
    try:
        return Module(read_bytes_as_text(path))
    except UnknownPtx as error:
        raise not_deferred(f"its PTX has {error}") from None


def write_without_kernels(ptx: str, rest: str) -> None:
    """PTX in which no body is switched off stays whole: it is what plain nvcc makes."""
    text = read_bytes_as_text(ptx)
    write_text_as_bytes(rest, text if key_in(text) is None else _module_in(ptx).part(()))


def _commands(chain: Sequence[Step], join: Step) -> list[list[str]]:
    """Without folders. Those of the source's own path stay, since debug information may hold it."""
    folder, own_files = os.path.dirname(chain[0].output), tuple(f"file={step.output}" for step in chain)
    words = (word for word in join.command if not word.startswith("--embedded-fatbin="))
    fatbinary = Step([word for word in words if not word.startswith("--image") or word.endswith(own_files)])
    steps = (step.replacing(f"{folder}/", "") for step in (*chain, fatbinary))
    return [[step.program, *step.command[1:]] for step in steps]


def _targets(chain: Sequence[Step], join: Step) -> list[str]:
    cicc, *assemblers = chain
    has_ptx = any(word.endswith(f"file={cicc.output}") for word in join.command)
    return [*(step.arch for step in assemblers if not step.is_check), *[cicc.arch.replace("sm_", "compute_")] * has_ptx]


def pass_for(gpu: int, file: LazyFile) -> int | None:
    """The number of the pass whose code the driver would take."""
    numbers = {named(target): number for number, each in enumerate(file.passes) for target in each.targets}
    best = best_for(gpu, numbers, file.laziness.nvcc_version)
    return numbers[best] if best else None


def _records(file: LazyFile) -> list[Record]:
    numbers = (pass_for(gpu, file) for gpu in GPU_NUMBERS)
    # A usage log's records are told apart by their braces.
    name = json.dumps(file.name, ensure_ascii=False)[1:-1].replace("{", r"\u007b").replace("}", r"\u007d")
    return [
        file_record(file),
        Record(Kind.NAME, name.encode(errors="backslashreplace")),
        Record(Kind.PASS_BY_GPU, bytes(NO_PASS if number is None else number for number in numbers)),
    ]


def defer_kernels(listing: Listing, texts: Mapping[str, Text], name: str, module_id: str, laziness: Laziness) -> None:
    """Give the finished object its records, unless it lacks nothing."""
    passes, chunks, join = [], dict[bytes, Record](), listing.joins[0]
    output = Path(listing.host_compile.output)
    if UNREGISTERED.encode() in (host_object := output.read_bytes()):
        raise not_deferred("the host uses an instance of a kernel that only another kernel's body instantiates")
    if all(key_in(read_bytes_as_text(chain[0].output)) is None for chain in listing.devices):
        return
    for chain in listing.devices:
        module, pieces = _module_in(chain[0].output), chunks_of(texts[chain[0].text].for_later().encode("latin-1"))
        chunks |= {piece: chunk_record(piece) for piece in pieces}
        kernels = {kernel: key_in(module.text_of(kernel)) for kernel in module.kernels}
        keys = [chunks[piece].key.hex() for piece in pieces]
        passes.append(DevicePass(_targets(chain, join), _commands(chain, join), keys, kernels))
    records = _records(LazyFile(name, module_id, laziness, passes))
    try:
        output.write_bytes(with_records(host_object, records, chunks.values()))
    except UnknownObject as error:
        raise not_deferred(error) from None
