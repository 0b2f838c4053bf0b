"""Commands for what outlives a build: the cache and the learned costs."""

from __future__ import annotations

import shutil

from kernelkiln.base.errors import KilnError, suggest
from kernelkiln.base.quantities import count, show_size
from kernelkiln.cache.pruning import prune, usage
from kernelkiln.cache.statistics import Counts, Statistics
from kernelkiln.cli.call import Call
from kernelkiln.cli.commands import CACHE_VERBS
from kernelkiln.library.layout import demand_folder
from kernelkiln.state.archive import export_cache, import_cache
from kernelkiln.state.folders import Folders
from kernelkiln.state.learned import COMMITTED_FILE, COSTS_FILE, Learned, read_learned

_FILES_TAKEN = {verb: int(verb in ("export", "import")) for verb in CACHE_VERBS}


def _statistics_line(counts: Counts, since: str) -> str:
    if not any(counts):
        return "no hits or misses are counted yet"
    rate = f" ({counts.hits / (counts.hits + counts.misses):.0%})" if counts.hits + counts.misses else ""
    remote = f", {counts.remote_hits} of them from the remote cache" * bool(counts.remote_hits)
    misses = f"{counts.misses} {'miss' if counts.misses == 1 else 'misses'}"
    uncacheable = f"; {count(counts.uncacheable, 'compile')} could not be cached" * bool(counts.uncacheable)
    return f"since {since}: {count(counts.hits, 'hit')}{rate}{remote}; {misses}{uncacheable}"


def cache(call: Call) -> int:
    verb, *files = call.operands or ["show"]
    settings = call.settings
    if verb not in _FILES_TAKEN:
        raise KilnError(f"unknown cache command '{verb}'" + suggest(verb, _FILES_TAKEN))
    if len(files) != _FILES_TAKEN[verb]:
        form = f"{verb} FILE" if _FILES_TAKEN[verb] else verb
        raise KilnError(f"the usage is: kernelkiln cache {form}")
    if settings.cache is None:
        raise KilnError(f"the cache is off (from {settings.origin('cache')}); name one with cache=FOLDER")
    if settings.cache_readonly and verb not in ("show", "export"):
        raise KilnError(f"the cache is read-only (from {settings.origin('cache_readonly')}); add cache_readonly=0")

    folder, done = settings.cache, {}
    if verb == "export":
        done["exported"] = export_cache(folder, call.cwd / files[0])
    elif verb == "import":
        done["imported"] = import_cache(folder, call.cwd / files[0], settings.cache_size)
    elif verb == "zero":
        Statistics(folder).zero()
    elif verb != "show":
        before = usage(folder)
        prune(folder, settings.cache_size if verb == "prune" else 0)
        done["removed"] = before.instances - usage(folder).instances
        shutil.rmtree(demand_folder(settings), ignore_errors=True)
    now, (counts, since) = usage(folder), Statistics(folder).read()
    lines = [f"{what} {count(number, 'object')}" for what, number in done.items()]
    held = f"{count(now.instances, 'instance')} in {count(now.units, 'unit')}"
    lines.append(f"{folder}: {held}, {show_size(now.size_bytes)} of {show_size(settings.cache_size)}")
    lines.append(_statistics_line(counts, since))
    if settings.remote_cache:
        lines.append(f"this command does not list or prune the remote cache {settings.given['remote_cache'][0]}")
    data = {"folder": str(folder), **now._asdict(), "limit_bytes": settings.cache_size, **counts._asdict(), **done}
    call.show(data | {"counted_since": since}, "\n".join(lines))
    return 0


def costs(call: Call) -> int:
    project, settings = call.project, call.settings
    own = [Folders(settings.build).state / COSTS_FILE]
    known = read_learned(project.root, own + ([settings.cache / COSTS_FILE] if settings.cache else []))
    scopes = tuple(f"{project.library}/{family.name}{mark}" for family in project.families for mark in "@:")
    samples = {key: found for key, found in known.samples.items() if key.startswith(scopes)}
    if not samples:
        raise KilnError(f"nothing is learned about {project.library} yet; run scons first")
    # The cache's cohorts are those of every project on this machine.
    own_shares = {key: share for key, share in known.own_shares.items() if key in samples}
    Learned(samples, read_learned(project.root, own).cohorts, own_shares).write(project.root / COMMITTED_FILE)
    text = (
        f"wrote {COMMITTED_FILE} with {count(len(samples), 'cost')}; commit it, so that first builds are planned right"
    )
    call.show({"file": str(project.root / COMMITTED_FILE), "costs": sorted(samples)}, text)
    return 0
