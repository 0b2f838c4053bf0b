"""Which CUDA releases suit a machine and a project, by what is known of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelkiln.model.arch import Target
from kernelkiln.model.version import Version
from kernelkiln.toolkits import catalog

CXX_PROGRAMS = {"gcc": "g++", "clang": "clang++"}


@dataclass(frozen=True)
class Requirements:
    """What a toolkit must suit. None stands for what is absent, or does not matter."""

    targets: Sequence[Target] = ()
    gcc: int | None = None
    glibc: str | None = None
    driver: str | None = None
    torch_cuda: str | None = None
    clang: int | None = None


def glibc_advice(glibc: str) -> str:
    return (
        f"add cuda={catalog.first_for_glibc(Version(glibc))} or newer, or name with cxx= a compiler that has older "
        "headers of its own, such as conda-forge's gxx"
    )


def host_clashes(cuda: Version, needs: Requirements) -> Iterator[str]:
    """Why it may not compile at all here, each with its way out."""
    if needs.glibc and cuda < catalog.first_for_glibc(Version(needs.glibc)):
        yield f"CUDA {cuda.release} clashes with the headers of glibc {needs.glibc}; {glibc_advice(needs.glibc)}"
    for name, major in (("gcc", needs.gcc), ("clang", needs.clang)):
        if major and major > (newest := catalog.newest_host_compiler(name, cuda)):
            advice = f"add cxx={CXX_PROGRAMS[name]}-{newest}"
            yield f"CUDA {cuda.release} takes {name} {newest} at most, and this is {major}; {advice}"


def run_time_clashes(cuda: Version, needs: Requirements) -> Iterator[str]:
    """Why what it compiles would not run here."""
    if needs.torch_cuda and Version(needs.torch_cuda).major != cuda.major:
        yield f"PyTorch was built for CUDA {needs.torch_cuda}; install one for CUDA {cuda.major}"
    if needs.driver and Version(needs.driver).major < cuda.major:
        yield f"the driver supports only CUDA {needs.driver}; update it, or add cuda={needs.driver}"


def clashes(cuda: Version, needs: Requirements) -> list[str]:
    lacking = [f"CUDA {cuda.release} has no {t.sm}" for t in needs.targets if not catalog.may_support(cuda, t)]
    return [*lacking, *host_clashes(cuda, needs), *run_time_clashes(cuda, needs)]


def releases_by_preference(needs: Requirements) -> list[Version]:
    """PyTorch's own, then from the default upwards, since a newer one needs a newer driver for its PTX."""
    known = [Version(release) for release in catalog.EXACT_VERSIONS]
    own = [release for release in known if needs.torch_cuda and release == needs.torch_cuda]
    older = [release for release in known if release < catalog.DEFAULT_TOOLKIT]
    return [*own, *(release for release in known if release >= catalog.DEFAULT_TOOLKIT), *reversed(older)]


def best_release(needs: Requirements) -> Version | None:
    return next((release for release in releases_by_preference(needs) if not clashes(release, needs)), None)
