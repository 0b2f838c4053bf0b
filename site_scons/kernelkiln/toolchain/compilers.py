"""The toolkit, host compiler and targets that the variables ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import Notify, Probes
from kernelkiln.settings import Settings
from kernelkiln.toolchain import spelling
from kernelkiln.toolchain.arch import Target
from kernelkiln.toolchain.fetch import Fetcher
from kernelkiln.toolchain.gpus import gpu_numbers
from kernelkiln.toolchain.host import HostCompiler, find_host_compiler
from kernelkiln.toolchain.locate import Locator
from kernelkiln.toolchain.toolkit import Toolkit

TargetGroups = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Compilers:
    """What a build compiles with and for, where each choice came from, and `notes` for the user."""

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


def _about_arch(settings: Settings, error: KilnError) -> KilnError:
    return KilnError(f"arch={(settings.arch or 'native')[:200]} (from {settings.origin('arch')}): {error}")


def requested_targets(settings: Settings, groups: TargetGroups) -> tuple[spelling.Request, str]:
    if settings.arch is None and not gpu_numbers():
        raise KilnError("no architecture is named, and there is no GPU to ask; add one, such as arch=sm_90a")
    try:
        request = spelling.parse(settings.arch or "native", groups, gpu_numbers)
    except KilnError as error:
        raise _about_arch(settings, error) from None
    return request, settings.origin("arch") if settings.arch else "the GPUs present"


def find_compilers(settings: Settings, environ: Mapping[str, str], groups: TargetGroups, notify: Notify) -> Compilers:
    request, targets_origin = requested_targets(settings, groups)
    locator = make_locator(settings, environ, notify)
    host = find_host_compiler(settings.cxx, environ, locator.probes)
    found = locator.choose(settings.cuda, settings.origin("cuda"), request.targets)
    try:
        targets, notes = found.toolkit.resolve(request)
    except KilnError as error:
        raise _about_arch(settings, error) from None
    return Compilers(locator, found.toolkit, found.origin, host, targets, targets_origin, tuple(notes))
