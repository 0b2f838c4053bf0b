"""From what a compiler or linker printed to what to type next."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from kernelkiln.model.arch import Target, named
from kernelkiln.model.version import Version
from kernelkiln.toolkits import catalog
from kernelkiln.toolkits.fit import CXX_PROGRAMS, glibc_advice

_ALL_BLACKWELL = ("sm_100f", "sm_101f", "sm_110f", "sm_120f")
# Instructions that only suffixed targets have, by the words of ptxas's complaint. The first match wins.
SUFFIXED_INSTRUCTIONS = {
    r"tcgen05": ("sm_100f", "sm_101f", "sm_110f"),
    r"wgmma": ("sm_90a",),
    r"mma with|\.kind::|block.scale": ("sm_120f",),
    r"\.rs\b": ("sm_100a", "sm_103a"),
    r"redux": ("sm_100f",),
    r"e2m1|e2m3|e3m2|ue8m0|\.m16n16|\.m16n8\b|\.m8n16": _ALL_BLACKWELL,
    r"setmaxnreg|tensormap\.replace": ("sm_90a", *_ALL_BLACKWELL),
}


@dataclass(frozen=True)
class Situation:
    """What advice on an error depends on, besides its text. Another tool's build has no `manifest`."""

    cuda: Version
    supported: Collection[str]
    manifest: str = "the family's kernel.toml"

    @property
    def release(self) -> str:
        """As `cuda=` takes it. A C++ compile has no toolkit."""
        return str(self.cuda.release) if self.supported else "auto"

    def fix(self, for_manifest: str, for_another_build: str) -> str:
        return for_manifest.replace("MANIFEST", self.manifest) if self.manifest else for_another_build

    def how_to_target(self, names: Sequence[str]) -> str:
        """arch= only takes targets away from another tool's build."""
        number = names[0].removeprefix("sm_")
        dotted = re.sub(r"(\d[af]?)$", r".\1", number)
        return self.fix(
            f"In MANIFEST, write:\n  arch = {json.dumps(names)}",
            f"Have the build ask for it:\n  -gencode arch=compute_{number},code={names[0]}, "
            f"or TORCH_CUDA_ARCH_LIST={dotted} for PyTorch, or CMAKE_CUDA_ARCHITECTURES={number}-real",
        )


def _available(needs: Collection[str], supported: Collection[str]) -> list[str]:
    """A toolkit from before the `f` targets has the same instructions in its `a` targets."""
    return [found for need in needs for found in [n for n in (need, need[:-1] + "a") if n in supported][:1]]


def _instruction(log: str, situation: Situation) -> Iterator[str]:
    unsupported = re.findall(r"(?:Instruction|Feature) '(.+?)' (?:is )?not supported on \.target '(\w+)'", log)
    too_old = re.findall(r"(?:Instruction|Feature|Modifier) '(.+?)' requires \.target (sm_\d+) or higher", log)
    known = [
        (text, needs) for key, needs in SUFFIXED_INSTRUCTIONS.items() for text, _ in unsupported if re.search(key, text)
    ]
    if known and (needs := _available(known[0][1], situation.supported)):
        working = [sm for sm in situation.supported if any(named(sm).meets(named(need)) for need in needs)]
        yield f"'{known[0][0]}' compiles only for {', '.join(working)}. {situation.how_to_target(needs)}"
    elif too_old:
        text, need = max(too_old, key=lambda found: named(found[1]))
        fix = f"Leave the older targets out with arch=, such as arch={need}. Else: {situation.how_to_target([need])}"
        yield f"'{text}' needs {need} or newer. {situation.fix(situation.how_to_target([need]), fix)}"
    elif unsupported:
        text, target = unsupported[0]
        suffixed = f"{target}a" if f"{target}a" in situation.supported else "sm_90a"
        yield f"{target} lacks '{text}', and {suffixed} may have it. {situation.how_to_target([suffixed])}"


def _architecture(log: str, situation: Situation) -> Iterator[str]:
    if found := re.search(
        r"(?:Unsupported gpu architecture|Value|Unknown arch name) '(?:sm|compute)_(\d{2,3})([af]?)'", log
    ):
        target = Target(int(found[1]))
        first = catalog.first_toolkit(target)
        fix = f"it has {', '.join(situation.supported)}"
        if catalog.is_dropped(target, situation.cuda):
            fix = f"add cuda={catalog.LAST_OF_12}"
        elif first and first > situation.cuda:
            fix = f"add cuda={first}"
        fix += situation.fix("", "; or leave it out with arch=native")
        yield f"CUDA {situation.cuda.release} has no sm_{found[1]}{found[2]}; {fix}."
        yield "If you did not ask for it, look for it in NVCC_APPEND_FLAGS and NVCC_PREPEND_FLAGS."


def _too_new(compiler: str, newest: int, situation: Situation) -> str:
    newer, program = catalog.first_for_host_compiler(compiler, newest + 1), f"{CXX_PROGRAMS[compiler]}-{newest}"
    other = f", or use a newer toolkit with cuda={newer}" if newer else ""
    choice = situation.fix(
        f"add cxx={program}", f"set CC={compiler}-{newest}, CXX, CUDAHOSTCXX and NVCC_CCBIN={program}"
    )
    return f"CUDA {situation.cuda.release} takes {compiler} {newest} at most. Install it and {choice}{other}."


def _host_compiler(log: str, situation: Situation) -> Iterator[str]:
    if found := re.search(r"unsupported GNU version! gcc versions later than (\d+)", log):
        yield _too_new("gcc", int(found[1]), situation)
    elif found := re.search(r"unsupported clang version! clang version must be less than (\d+)", log):
        yield _too_new("clang", int(found[1]) - 1, situation)
    elif functions := re.findall(r"exception specification is incompatible.*\"(rsqrt|cospi|sinpi)", log):
        advice = glibc_advice("2.42" if "rsqrt" in functions else "2.41")
        fix = situation.fix(advice, advice.replace("cxx=", "NVCC_CCBIN"))
        yield f"CUDA {situation.cuda.release} clashes with the math functions in this glibc's headers: {fix}."
    elif found := re.search(r"Unsupported \.version ([\d.]+); current version is '([\d.]+)'", log):
        yield f"cicc writes PTX {found[1]}, and ptxas reads {found[2]}: the toolkit is a mix of versions. Reinstall it."


def _header(log: str, situation: Situation) -> Iterator[str]:
    if found := re.search(r"fatal error: (?:(.+): No such file|'(.+)' file not found)", log):
        name = found[1] or found[2]
        toolkits = r"cu(?:blas|sparse|solver|rand|fft)|nv(?:rtc|JitLink|tx3)"
        if name.startswith(("cutlass/", "cute/")):
            yield situation.fix(
                'Set cutlass = "4.2" in [tool.kernelkiln], or check that your version of CUTLASS has this header.',
                f"{name} is CUTLASS's, which trees often hold as a submodule: git submodule update --init --recursive",
            )
        elif name.startswith(("torch/", "ATen/", "c10/", "pybind11/")):
            yield situation.fix("Set torch = true in MANIFEST.", f"For {name}, install a CUDA build of PyTorch first.")
        elif name == "Python.h":
            install = "install Python's development headers, such as the package python3-dev."
            yield situation.fix(f"Set `module` in MANIFEST, and {install}", f"For {name}, {install}")
        elif re.match(rf"{toolkits}|cudnn|nccl", name):
            fix = f"add cuda={situation.release}, which finds or fetches CUDA's libraries"
            if not re.match(toolkits, name):
                fix = f"install {'NCCL' if name.startswith('nccl') else 'cuDNN'}, and add its include folder to CPATH"
            yield situation.fix(
                "Name this CUDA library in `link` in MANIFEST, and it is found or fetched.", f"For {name}, {fix}."
            )
        elif situation.manifest:
            yield f"Correct the name, or add the folder that has {name} to `include` in {situation.manifest}."
        elif re.match(r"cuda(?:_runtime|_fp16|_bf16|\.h|/)|crt/|nv/target|cub/|thrust/", name):
            yield f"{name} is the toolkit's. Add cuda={situation.release}, which sets CUDA_HOME to a whole one."


def _shared_memory(log: str, situation: Situation) -> Iterator[str]:
    fix = situation.fix("shrink the tile, or drop the instance with [[exclude]] in MANIFEST", "or shrink the tile")
    if found := re.search(r"uses too much shared data \((0x\w+) bytes, (0x\w+) max\)", log):
        used, most = (int(size, 16) // 1024 for size in found.groups())
        yield f"The kernel has {used} KiB of static shared memory, and the limit is {most} KiB."
        yield f"Use dynamic shared memory, {fix}."
    elif re.search(r"SMEM usage exceeded|requires Stages set to value", log):
        yield f"The tile does not fit into shared memory: {fix.removeprefix('or ')}."


def _symbol(log: str, situation: Situation) -> Iterator[str]:
    if found := re.search(r"Unresolved extern function '(.+?)'", log):
        fix = situation.fix("Set rdc = true in MANIFEST", "Compile with -rdc=true, and link the device code")
        yield f"{found[1]} is a device function from another file. {fix}."


def _link(log: str, situation: Situation) -> Iterator[str]:
    if not situation.manifest:
        return
    if found := re.search(r"(?:[uU]ndefined reference to|hidden symbol) [`'](.+?)'", log):
        library = re.match(r"cublasLt|cublas|cusparse|cusolver|curand|cufft|nvrtc|nccl|cu(?=[A-Z])", found[1])
        if library:
            yield f'Add link = ["{"cuda" if library[0] == "cu" else library[0]}"] to {situation.manifest}.'
        else:
            yield f"Nothing defines {found[1][:200]}. Add its file to `sources`, or its library to `link`."
    elif found := re.search(r"cannot find -l(\S+?):?(?:\s|$)", log):
        yield f'Install lib{found[1]}, or add its folder to `link`, as in "-L/opt/lib".'
    elif "multiple definition of" in log:
        yield "A header defines this in every unit that includes it. Make it inline or static, or move it to `sources`."
    elif "relocation truncated to fit" in log:
        yield 'The library passes 2 GB. Add flags = ["-Xfatbin", "-compress-all"], or precompile fewer instances.'


_DIAGNOSES: tuple[Callable[[str, Situation], Iterator[str]], ...] = (
    _instruction,
    _architecture,
    _host_compiler,
    _header,
    _shared_memory,
    _symbol,
    _link,
)


def advise(log: str, situation: Situation) -> list[str]:
    return [line for diagnose in _DIAGNOSES for text in diagnose(log, situation) for line in text.splitlines()]
