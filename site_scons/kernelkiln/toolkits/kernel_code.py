"""How a kernel differs between two objects: in what it computes or needs, or only in the order of its instructions."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernelkiln.compilers.gcc.objects import section_headers, string_at
from kernelkiln.compilers.nvcc import fatbin
from kernelkiln.compilers.nvcc.cubin import Cubin
from kernelkiln.compilers.nvcc.ptx import Module
from kernelkiln.compilers.nvcc.stub import FATBIN_SECTIONS
from kernelkiln.toolkits.binary import Cuobjdump, without_file_ids

ONLY_ORDER = "has the same instructions in another order"
# What an instruction's place decides: its predicate, its registers and where it jumps to.
_PREDICATE, _REGISTER = re.compile(r"^@\S+ "), re.compile(r"\b(?:U?[RP]|B|SB)\d+\b(?:\.reuse)?|%[a-z]+\d+")
_JUMP = re.compile(r"^((?:BRA|BRX|BSSY|CALL|RET|JMP|LEPC|WARPSYNC\.COLLECTIVE)\S*) .*")
# ptxas moves a value with whichever unit is idle.
_MOVE = re.compile(r"^IMAD\.(?:MOV\.)?U32 r, RZ, RZ,|^IMAD\.MOV r, RZ, RZ,")
_FLOAT_OPCODE = re.compile(
    r"(?:[FD](?:ADD|MUL|FMA)|H(?:ADD|MUL|FMA)2|MUFU|[FI]2[FI]P?|FRND|[DHQ]G?MMA)\S*"
    r"|(?:add|sub|mul|fma|mad|div|rcp|sqrt|rsqrt|ex2|lg2|sin|cos|tanh|cvt)\.\S*f\d\d\S*"
)
# This is how ptxas loads a constant of 16 or 32 bits.
_LOADS_CONSTANT = re.compile(r"HFMA2\S* r, -RZ, RZ,")
_PTX_INSTRUCTION = re.compile(r"^\s*(?:@\S+\s+)?([a-z][\w.:]*)\s+([^;]*);", re.MULTILINE)
_PTX_SHARED = re.compile(r"\.shared\s+\.align\s+(\d+)\s+\.\w+\s+[\w$]+(?:\[(\d*)\])?")
_PTX_BOUNDS = re.compile(r"^\.(?:maxntid|reqntid|minnctapersm|maxnreg|reqnctapercluster)\b.*", re.MULTILINE)


class KernelCode(NamedTuple):
    """`figures` are what it needs, by their names in a message. Of PTX, only the arithmetic is among `instructions`."""

    instructions: tuple[str, ...]
    figures: dict[str, object]


Kernels = dict[tuple[str, str], KernelCode]
"""By architecture and name."""


def _without_place(instruction: str) -> str:
    bare = _JUMP.sub(r"\1", _REGISTER.sub("r", _PREDICATE.sub("", instruction)))
    return _MOVE.sub("MOV r,", bare)


def _images(path: Path) -> Iterator[fatbin.Image]:
    data = path.read_bytes()
    _, headers, names = section_headers(data)
    for name_at, _, _, _, start, size, *_ in headers:
        if string_at(names, name_at) in FATBIN_SECTIONS:
            yield from fatbin.images_in(data[start : start + size])


def _of_ptx(module: Module, kernel: str) -> KernelCode:
    text = module.part(module.reach([kernel]))
    found = (" ".join([opcode, *operands.split()]) for opcode, operands in _PTX_INSTRUCTION.findall(text))
    shared = sorted(f"{size or 'dynamic'} aligned to {alignment}" for alignment, size in _PTX_SHARED.findall(text))
    return KernelCode(
        tuple(sorted(_without_place(each) for each in found if _FLOAT_OPCODE.match(each))),
        {"shared memory": ", ".join(shared) or "none", "launch bounds": " ".join(_PTX_BOUNDS.findall(text)) or "none"},
    )


def read_kernels(path: Path, tool: Cuobjdump) -> Kernels:
    """Those of its cubins, and of PTX that it has for an architecture without one."""
    sass, images, found = tool.sass(path), list(_images(path)), Kernels()
    for image in images:
        if image.is_cubin:
            cubin = Cubin(image.unpacked(), image.arch)
            for kernel in cubin.kernels():
                name, (size, alignment) = without_file_ids(kernel.name), cubin.shared_memory(kernel.name)
                figures: dict[str, object] = {
                    "registers": kernel.registers,
                    "bytes of spills": kernel.spill_bytes,
                    "bytes of stack": kernel.stack_bytes,
                    "shared memory": f"{size} bytes aligned to {alignment}" if size else "none",
                    "launch bounds": cubin.thread_limits(kernel.name) or "none",
                }
                # cuobjdump leaves out the suffix of a family.
                bodies = sass.get((image.arch, name)) or sass[image.arch.rstrip("f"), name]
                found[image.arch, name] = KernelCode(tuple(each for body in sorted(bodies) for each in body), figures)
        elif image.is_ptx and not any(other.is_cubin and other.arch == image.arch for other in images):
            module, arch = Module(image.unpacked().rstrip(b"\0").decode("latin-1")), image.arch.replace("sm", "compute")
            found |= {(arch, without_file_ids(name)): _of_ptx(module, name) for name in module.kernels}
    return found


def _arithmetic(instructions: Counter[str]) -> Counter[str]:
    kept = (each for each in instructions if _FLOAT_OPCODE.match(each) and not _LOADS_CONSTANT.match(each))
    return Counter({each: instructions[each] for each in kept})


def _more_and_fewer(plain: Counter[str], ours: Counter[str]) -> str:
    before, after = (Counter(each.split()[0] for each in side.elements()) for side in (plain, ours))
    changes = [
        f"{after[name] - before[name]:+} {name}" for name in sorted(before | after) if after[name] != before[name]
    ]
    return ", ".join(changes[:6]) or "other operands"


def how_it_differs(plain: KernelCode, ours: KernelCode) -> str:
    """Empty if it does not, and `ONLY_ORDER` if that is all."""
    found = [
        f"{name}: {ours.figures[name]}, not {value}"
        for name, value in plain.figures.items()
        if ours.figures[name] != value
    ]
    before, after = (
        Counter(_without_place(each) for each in code.instructions if each != "NOP") for code in (plain, ours)
    )
    if _arithmetic(before) != _arithmetic(after):
        found.insert(0, f"floating-point arithmetic: {_more_and_fewer(_arithmetic(before), _arithmetic(after))}")
    elif before != after:
        found.append(f"other instructions than floating-point arithmetic: {_more_and_fewer(before, after)}")
    if found:
        return f"differs in {'; and in '.join(found)}"
    return "" if plain.instructions == ours.instructions else ONLY_ORDER
