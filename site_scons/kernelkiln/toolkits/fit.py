"""Which CUDA releases suit a machine and a project, by what is known of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelkiln.model.arch import Target
from kernelkiln.model.version import Version
from kernelkiln.toolkits import catalog

# From this release on, glibc declares math functions that older CUDA headers declare otherwise.
CLASHING_GLIBC = Version("2.42")
FIRST_FOR_NEW_GLIBC = Version("13.2")
GLIBC_ADVICE = (
    f"add cuda={FIRST_FOR_NEW_GLIBC} or newer, or name with cxx= a compiler that has older headers of its own, "
    "such as conda-forge's gxx"
)


@dataclass(frozen=True)
class Requirements:
    """What a toolkit must suit. None stands for what is absent, or does not matter."""

    targets: Sequence[Target] = ()
    gcc: int | None = None
    glibc: str | None = None
    driver: str | None = None
    torch_cuda: str | None = None


def host_clashes(cuda: Version, needs: Requirements) -> Iterator[str]:
    """Why it may not compile at all here, each with its way out."""
    if needs.glibc and Version(needs.glibc) >= CLASHING_GLIBC and cuda < FIRST_FOR_NEW_GLIBC:
        yield f"CUDA {cuda.release} clashes with the headers of glibc {needs.glibc}; {GLIBC_ADVICE}"
    if needs.gcc and needs.gcc > (newest := catalog.newest_gcc(cuda)):
        yield f"CUDA {cuda.release} takes gcc {newest} at most, and this is {needs.gcc}; add cxx=g++-{newest}"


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
