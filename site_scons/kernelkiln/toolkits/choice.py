"""The toolkit, host compiler and targets that the variables ask for."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import Notify, Probes
from kernelkiln.compilers.gcc.host import HostCompiler, find_host_compiler, named_in_nvcc_flags, without_named_compiler
from kernelkiln.model.arch import Target
from kernelkiln.settings import COMMAND_LINE, Settings, about_arch
from kernelkiln.toolkits import spelling
from kernelkiln.toolkits.fetch import Fetcher
from kernelkiln.toolkits.fit import Requirements, run_time_clashes
from kernelkiln.toolkits.gpus import find_driver, gpu_numbers
from kernelkiln.toolkits.health import allows_any_compiler, can_compile
from kernelkiln.toolkits.locate import Found, Locator
from kernelkiln.toolkits.toolkit import Toolkit
from kernelkiln.toolkits.unused import unused_settings

TargetGroups = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Compilers:
    """What a build compiles with and for, where each choice came from, and `notes` for the user.

    The compilers run with `environ`.
    """

    environ: Mapping[str, str]
    locator: Locator
    toolkit: Toolkit
    toolkit_origin: str
    host: HostCompiler
    targets: tuple[Target, ...]
    targets_origin: str
    notes: tuple[str, ...]


def make_locator(settings: Settings, environ: Mapping[str, str], notify: Notify) -> Locator:
    fetcher = Fetcher(settings.tools, settings.offline, environ, notify)
    return Locator(environ, fetcher, Probes(settings.tools / "probes"))


def requested_targets(settings: Settings, groups: TargetGroups) -> tuple[spelling.TargetRequest, str]:
    if settings.arch is None and not gpu_numbers():
        why = f"the driver cannot be asked: {error}" if (error := find_driver().error) else "there is no GPU to ask"
        raise KilnError(f"no architecture is named, and {why}; add one, such as arch=sm_90a")
    try:
        request = spelling.parse_variable(settings.origin("arch"), settings.arch or "native", groups, gpu_numbers)
    except KilnError as mistake:
        raise about_arch(settings, mistake) from None
    return request, settings.origin("arch") if settings.arch else "the GPUs present"


def host_compiler(
    settings: Settings, environ: Mapping[str, str], probes: Probes
) -> tuple[HostCompiler, Mapping[str, str]]:
    """The compiler, and the environment to run nvcc in. Our own variable beats a `-ccbin` that conda put there."""
    if settings.origin("cxx") in (COMMAND_LINE, "KERNELKILN_CXX") and named_in_nvcc_flags(environ):
        environ = without_named_compiler(environ)
    return find_host_compiler(settings.cxx, environ, probes), environ


def requirements(
    host: HostCompiler, targets: Sequence[Target], flags: Sequence[str], torch_cuda: str | None
) -> Requirements:
    """The driver counts only if the build is for one of its GPUs."""
    driver = find_driver()
    is_for_here = any(target.fit(gpu.number) for target in targets for gpu in driver.gpus)
    gcc, clang = (None, None) if allows_any_compiler(flags) else (host.gcc, host.clang)
    return Requirements(targets, gcc, host.glibc, driver.cuda if is_for_here else None, torch_cuda, clang)


def choose_toolkit(
    settings: Settings,
    locator: Locator,
    needs: Requirements,
    flags: Sequence[str],
    host: HostCompiler,
    environ: Mapping[str, str],
) -> Found:
    """The one that `cuda=` names, or else the first that compiles with this host compiler and these flags."""
    compiles = functools.partial(can_compile, flags, host=host, environ=environ, probes=locator.probes)
    return locator.choose(settings.cuda, settings.origin("cuda"), needs, compiles)


def find_compilers(
    settings: Settings,
    environ: Mapping[str, str],
    groups: TargetGroups,
    notify: Notify,
    flags: Sequence[str] = (),
    torch_cuda: str | None = None,
) -> Compilers:
    request, targets_origin = requested_targets(settings, groups)
    locator = make_locator(settings, environ, notify)
    host, own_environ = host_compiler(settings, environ, locator.probes)
    needs = requirements(host, request.targets, [*flags, *environ.get("NVCC_APPEND_FLAGS", "").split()], torch_cuda)
    found = choose_toolkit(settings, locator, needs, flags, host, own_environ)
    try:
        targets, notes = found.toolkit.resolve(request)
    except KilnError as error:
        raise about_arch(settings, error) from None
    notes += [
        f"this will not run here: {why}"
        for why in run_time_clashes(found.toolkit.version, replace(needs, torch_cuda=None))
    ]
    notes += unused_settings(settings, environ, found, host)
    return Compilers(own_environ, locator, found.toolkit, found.origin, host, targets, targets_origin, tuple(notes))
