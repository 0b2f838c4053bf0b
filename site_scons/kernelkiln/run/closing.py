"""A run's closing lines."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from kernelkiln.base.quantities import count, some
from kernelkiln.report.progress import Progress
from kernelkiln.run.backdated_files import BackdatedFiles
from kernelkiln.run.verdict import Tally
from kernelkiln.settings import Settings
from kernelkiln.state.caches import cache_of
from kernelkiln.toolkits.started import leads_to_a_toolkit
from kernelkiln.toolkits.toolkit import Toolkit

WHY_NO_COMPILE = (
    "the build may be up to date, or have found no CUDA and built without it; an installer may have used a wheel or "
    "its own cache; ccache or sccache may have had every object; or the compilers ran in a container, under sudo or "
    "without LD_PRELOAD"
)


def cache_lines(settings: Settings, names_other_trees: bool) -> Iterator[str]:
    if names_other_trees:
        yield "in a cached object, `__FILE__` may name the folder where it was first built; paths=exact prevents that"
    if any(moved := cache_of(settings).remote_counts()):
        yield f"the remote cache gave {count(moved[0], 'object')}, and took {moved[1]}"


def lazy_lines(backdated: BackdatedFiles) -> Iterator[str]:
    """For a run without `lazy=`."""
    if backdated.linked_lazily:
        files = some(list(map(os.path.basename, backdated.linked_lazily)), 2)
        yield f"an earlier run's lazy objects were linked into {files}"


def unfinished_lines(tally: Tally, has_compiled: bool) -> Iterator[str]:
    if tally.of_other_shards and not tally.too_late:
        left = some([os.path.basename(source) for source in tally.of_other_shards])
        yield f"this shard stopped before {left}, which no running shard compiles; finish without shard="
    if tally.too_late:
        left = some([os.path.basename(source) for source in tally.too_late])
        advice = "run it again" if has_compiled else "no compile can end before the deadline, so give a later one"
        yield f"the deadline stopped the build before {left}; finished objects are kept; {advice}"


def toolkit_lines(used: Collection[Toolkit], chosen: Path | None) -> Iterator[str]:
    """`chosen` is the folder that `cuda=` gave the command."""
    for root in sorted({toolkit.root for toolkit in used}) if chosen else ():
        if os.path.realpath(root) != os.path.realpath(str(chosen)):
            yield f"cuda= had no effect: the build was configured with the nvcc in {root}. Configure it again"


def no_compile_lines(tally: Tally, environ: Mapping[str, str], verbose: bool) -> Iterator[str]:
    """For a build that has started no compile for a GPU."""
    if not leads_to_a_toolkit(environ):
        yield "no CUDA file was compiled; no nvcc was found, so try cuda=auto"
    else:
        is_configuring = tally.probes and not tally.delivered
        yield "saw only the configure step's test compiles" if is_configuring else "no CUDA file was compiled"
    if verbose:
        yield WHY_NO_COMPILE


def more_about_the_compiled(progress: Progress, tally: Tally, in_vain: int) -> str:
    text = f" ({progress.fused} fused, {progress.forked} forked)" if progress.forked else f" ({progress.fused} fused)"
    if in_vain:
        text += f", of which the build did not ask for {in_vain}"
    return text + (f", ran {count(tally.turns, 'other compile')} within the budget" if tally.turns else "")
