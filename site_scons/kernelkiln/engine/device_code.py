"""How our own targets are told to nvcc: in a compile, and in the device link of relocatable code."""

import os
from collections.abc import Sequence
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import link_atomic
from kernelkiln.compilers.arguments import Flag, has, words_of
from kernelkiln.compilers.gcc.host import NVCC_FLAG_VARIABLES, nvcc_command
from kernelkiln.compilers.nvcc import flags
from kernelkiln.engine.recipes import with_options_files
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.arch import Target


def _uses_lto(workspace: Workspace, parsed: Sequence[Flag]) -> bool:
    """nvcc refuses it beside `-G`, so a build for debugging goes without."""
    return has(parsed, *flags.LTO_FLAGS) and workspace.settings.profile != "debug"


def with_targets(workspace: Workspace, targets: Sequence[Target], words: Sequence[str]) -> list[str]:
    """The targets and then the flags of a compile. nvcc refuses `-dlto` beside `-gencode`, so it goes into those."""
    parsed = flags.parse(words)
    if has(parsed, *flags.LTO_FLAGS):
        rest = [*words_of(flag for flag in parsed if flag.name not in flags.LTO_FLAGS), "-rdc=true"]
    else:
        rest = list(words)
    elsewhere = {name: flags.parse(workspace.environ.get(name, "").split()) for name in NVCC_FLAG_VARIABLES}
    elsewhere["an options file"] = with_options_files(workspace, (flag for flag in parsed if flag.name == "-optf"))
    for place, hidden in elsewhere.items():
        if has(hidden, *flags.LTO_FLAGS):
            raise KilnError(f"-dlto in {place} would clash with the targets; move it to the build's own flags")
    for_lto = _uses_lto(workspace, parsed)
    return [*(word for target in targets for word in target.gencode(for_lto)), *rest]


def _lay_out_nvvm(workspace: Workspace, folder: Path) -> list[str]:
    """Flags that show nvlink the libnvvm of a toolkit from PyPI, which has it in another place and under another name.

    nvcc derives that place from libdevice's, and lets us name this only if it reads no profile.
    """
    toolkit = workspace.toolkit
    found = [path for libraries in toolkit.library_dirs for path in sorted(Path(libraries).glob("libnvvm.so*"))]
    if not found or Path(toolkit.root, "nvvm/lib64/libnvvm.so").exists():
        return []
    link_atomic(folder / "lib64/libnvvm.so", found[0])
    return [
        *("--dont-use-profile", "-ldir", workspace.argument(folder / "libdevice")),
        *(f"-I{headers}" for headers in toolkit.include_dirs),
    ]


def device_link(
    workspace: Workspace, targets: Sequence[Target], parsed: Sequence[Flag], scratch: Path
) -> tuple[list[str], dict[str, str]]:
    """The command without its inputs and output, and its environment. `parsed` are the flags of the compiles."""
    toolkit, environ = workspace.toolkit, dict(workspace.environ)
    command = [*nvcc_command(toolkit.nvcc, workspace.host, environ), "-dlink", "-Xcompiler", "-fPIC"]
    command += [word for target in targets for word in target.gencode()]
    command += flags.device_link_flags(parsed)
    if _uses_lto(workspace, parsed) and any(target.cubin for target in targets):
        command += ["-dlto", *_lay_out_nvvm(workspace, scratch / "nvvm")]
        environ["PATH"] = os.pathsep.join([toolkit.bin, environ.get("PATH", os.defpath)])
    return command, environ
