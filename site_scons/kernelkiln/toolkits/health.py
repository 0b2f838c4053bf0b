"""Whether a toolkit can compile at all with a host compiler."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelkiln.base.errors import KilnError, ToolFailed
from kernelkiln.base.tools import Probes, run_tool
from kernelkiln.compilers.gcc.host import HEADER_PATH_VARIABLES, NVCC_FLAG_VARIABLES, HostCompiler, nvcc_command
from kernelkiln.model.version import Version
from kernelkiln.toolkits.toolkit import Toolkit, parse_release


def allows_any_compiler(flags: Sequence[str]) -> list[str]:
    return [flag for flag in flags if flag.endswith("-allow-unsupported-compiler")][:1]


def check_toolkit(
    flags: Sequence[str], toolkit: Toolkit, host: HostCompiler, environ: Mapping[str, str], probes: Probes
) -> None:
    """That nvcc accepts the host compiler and its headers, and that its programs are of one release."""
    lenient = allows_any_compiler(flags)

    def ask() -> tuple[bool, list[str]]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "empty.cu").touch()
            # The first makes the device's pass, and the second the host's.
            for product in ("-ptx", "-cuda"):
                command = [*nvcc_command(toolkit.nvcc, host, environ), *lenient, product, "empty.cu"]
                result = run_tool(command, {**environ, "TMPDIR": "."}, Path(folder))
                if result.returncode:
                    raise ToolFailed(f"{toolkit.nvcc} cannot compile an empty file with {host.banner}", result.stdout)
            ptx = "".join(path.read_text(errors="replace") for path in Path(folder).glob("*.ptx"))
        versions = {"nvcc": toolkit.nvcc_version, "cicc": parse_release(ptx), "ptxas": toolkit.ptxas_version}
        if len({Version(version).release for version in versions.values() if version}) > 1:
            found = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
            raise KilnError(
                f"the toolkit in {toolkit.root} is a mix of versions: {found}. Reinstall it in one version, as with "
                f"pip install 'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={toolkit.version.release}.*'"
            )
        return True, []

    variables = [environ.get(name) for name in (*NVCC_FLAG_VARIABLES, *HEADER_PATH_VARIABLES)]
    probes.recall(("toolkit compiles", toolkit.identity, host.identity, host.glibc, lenient, variables), bool, ask)


def can_compile(
    flags: Sequence[str], toolkit: Toolkit, host: HostCompiler, environ: Mapping[str, str], probes: Probes
) -> bool:
    """Distributions patch their toolkits, so one that should clash is tried."""
    try:
        check_toolkit(flags, toolkit, host, environ, probes)
    except KilnError:
        return False
    return True
