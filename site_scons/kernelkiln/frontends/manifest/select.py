"""Which instances a build wants."""

import re
from collections.abc import Collection, Sequence
from fnmatch import translate

from kernelkiln.base.errors import KilnError, closest
from kernelkiln.frontends.manifest.instances import Expansion, Instance


def why_absent(word: str, expansion: Expansion) -> str:
    """The end of a sentence about a name or glob that picks no instance."""
    matches = re.compile(translate(word.partition("@")[0])).match
    reasons = {
        f"{skip.why} (asked: {skip.arch})": None
        for skip in expansion.skipped
        if any(map(matches, skip.names))
        or (not skip.names and (matches(skip.family) or word.startswith(skip.family + "_")))
    }
    if reasons:
        return f": it is skipped: {'; '.join(reasons)}"
    families = {instance.variant.family.name for instance in expansion.instances}
    match = closest(word, [*families, *(instance.name for instance in expansion.instances[:5000])])
    return f"; did you mean '{match}'?" if match else "; `kernelkiln plan --json` lists the instances"


def select(expansion: Expansion, only: Sequence[str], used: Collection[str] | None) -> list[Instance]:
    """`only` and a usage log each replace `precompile`, and together they narrow each other.

    Existing source files are always wanted, unless a glob picks some of them: a library without them does not link.
    """
    if not only and used is None:
        return [instance for instance in expansion.instances if instance.precompiled]
    picked: set[int] = set()
    for glob in only:
        matches = re.compile(translate(glob)).match
        found = [i.order for i in expansion.instances if matches(i.name) or glob == i.variant.family.name]
        if not found:
            raise KilnError(f"only={glob} matches no instance{why_absent(glob, expansion)}")
        picked.update(found)
    all_files = not any(expansion.instances[order].source for order in picked)
    return [
        instance
        for instance in expansion.instances
        if (instance.source and all_files)
        or ((not only or instance.order in picked) and (instance.source or used is None or instance.name in used))
    ]
