"""One unit from source to stored object."""

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import msgspec

from kernelkiln.base.errors import explain
from kernelkiln.base.files import digest, file_digest, replacing, write_atomic, write_if_changed
from kernelkiln.codegen.unit import PLAIN_TAIL_MARK, unit_source
from kernelkiln.driver.context import check_path_for_nvcc
from kernelkiln.driver.planning import Planner
from kernelkiln.driver.reuse import Ready
from kernelkiln.execute.events import Event, Noted
from kernelkiln.execute.huge_pages import LEAST_PEAK_BYTES, huge_page_variables
from kernelkiln.execute.inputs import CHANGED_MEANWHILE
from kernelkiln.execute.outcome import Attempt, Ending
from kernelkiln.execute.receipts import FORMAT, Receipt, Stored
from kernelkiln.execute.worker.order import Order
from kernelkiln.plan.model import Kind, Unit

OBJECT = "unit.o"
# gcc collects no garbage below twice this many KiB. That leaves the object as it is, and cicc's peak is higher anyway.
_RARE_COLLECTIONS = "--param=ggc-min-heapsize=524288"


def is_generated(unit: Unit) -> bool:
    """A file that is alone in its unit is compiled as it stands."""
    return unit.recipe.kind is Kind.LAUNCHER or len(unit.members) > 1


class UnitCompiler:
    def __init__(self, planner: Planner, emit: Callable[[Event], None]) -> None:
        self._planner, self._context, self._emit = planner, planner.context, emit
        self._attempts: Counter[str] = Counter()
        self._scratch: dict[Unit, Path] = {}
        self._cache_works = True
        self.stored: dict[Unit, Stored] = {}

    def _source(self, unit: Unit) -> str:
        if is_generated(unit):
            return self._context.argument(self._context.layout.unit_source(unit))
        source = unit.members[0].source
        return f"./{source}" if source.startswith(("-", "@")) else source

    def order(self, unit: Unit, idle_cores: bool, cautious: bool, roomy: bool) -> Order:
        context, recipe = self._context, unit.recipe
        command, name = self._planner.commands[recipe], digest(recipe.arch, unit.names)
        # A job on a lost node may still be writing, so no two attempts share a folder.
        self._scratch[unit] = context.layout.scratch / f"{name[:12]}{self._attempts[name] or ''}"
        self._attempts[name] += 1
        scratch, source = context.argument(self._scratch[unit]), self._source(unit)
        launcher = () if context.settings.fuse == "stable" else context.settings.launcher
        maps = [f"-ffile-prefix-map={folder}={place[1:]}" for place, folder in context.places.folders.items()]
        maps = [f"-ffile-prefix-map={context.root}=.", *sorted(maps, key=len)]
        words = [*launcher, *command.program, *command.flags, "-c", source, "-o", f"{scratch}/{OBJECT}"]
        order = Order(words, str(context.root), scratch, f"{scratch}/unit.d")
        if not recipe.kind.uses_nvcc:
            return order if launcher else order._replace(command=words + maps)
        if launcher or command.threads > 1:
            return order
        plain = recipe.kind is Kind.LAUNCHER and not recipe.family.template
        heavy = self._planner.pricing.of_unit(unit).demand(len(unit.members)).peak_bytes >= LEAST_PEAK_BYTES
        return order._replace(
            module_id=f"_{name[:8]}_7_unit_cu_{name[8:16]}",
            shared=context.argument(context.layout.scratch / "front") if plain else "",
            mark=PLAIN_TAIL_MARK,
            overlap=idle_cores and not cautious,
            share_beside=not cautious,
            host_flags=maps + [_RARE_COLLECTIONS] * context.host.is_gcc,
            environ=self._allocator | (self._huge_pages if roomy and heavy and context.settings.huge_pages else {}),
        )

    @cached_property
    def _allocator(self) -> dict[str, str]:
        """cicc allocates with jemalloc, which otherwise pads each of its many large blocks by a page."""
        return {} if "MALLOC_CONF" in self._context.environ else {"MALLOC_CONF": "cache_oblivious:false"}

    @cached_property
    def _huge_pages(self) -> dict[str, str]:
        context = self._context
        library = context.argument(context.layout.scratch / "huge_pages.so")
        return huge_page_variables(context.host.path, library, context.root, context.environ)

    def prepare(self, unit: Unit) -> None:
        context = self._context
        if unit.recipe.kind.uses_nvcc:
            check_path_for_nvcc(self._source(unit))
        self._scratch[unit].mkdir(parents=True, exist_ok=True)
        if is_generated(unit):
            path = context.layout.unit_source(unit)
            to_root = os.path.relpath(context.root.resolve(), path.parent.resolve())
            text = unit_source(context.project.library, unit, to_root, lambda name: (context.root / name).is_file())
            write_if_changed(path, text)

    def collect(self, unit: Unit, attempt: Attempt) -> Attempt:
        scratch = self._scratch.pop(unit)
        try:
            if attempt.ending is Ending.COMPILED:
                self._store(unit, attempt, scratch / OBJECT)
                self._context.layout.failure_log(unit).unlink(missing_ok=True)
            elif attempt.log:
                with contextlib.suppress(OSError):
                    write_atomic(self._context.layout.failure_log(unit), attempt.log)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return attempt

    def learn(self, unit: Unit, attempt: Attempt) -> None:
        self._planner.pricing.learn(unit, attempt.seconds, attempt.peak_bytes)

    def _store(self, unit: Unit, attempt: Attempt, made: Path) -> None:
        context, stock, command = self._context, self._planner.stock, self._planner.commands[unit.recipe]
        read = {context.places.portable(path) for path in attempt.inputs if "<instance" not in path and path != "<"}
        read.discard(context.places.portable(str(context.layout.unit_source(unit))))
        inputs = stock.digests.snapshot(read, attempt.began_ns)
        status = made.stat()
        receipt = Receipt(
            format=FORMAT,
            recipe=command.key,
            parts=command.parts,
            arch=unit.recipe.arch,
            members={member.name: member.key for member in unit.members},
            inputs=stock.input_sets.put(inputs),
            sha256=file_digest(made),
            size_bytes=status.st_size,
            seconds=round(attempt.seconds, 2),
            peak_bytes=attempt.peak_bytes,
            mtime_ns=status.st_mtime_ns,
        )
        stored = self._place(unit, receipt, attempt.log, made)
        cache = context.cache
        if cache and not cache.readonly and self._cache_works and CHANGED_MEANWHILE not in inputs.values():
            try:
                cache.put(stored, inputs, attempt.log)
            except OSError as error:
                self._cache_works = False
                self._emit(Noted(f"going on without writing to the cache: {explain(error)}"))

    def _place(self, unit: Unit, receipt: Receipt, log: str, made: Path) -> Stored:
        """The receipt goes first. It names the new object's time stamp, so it never vouches for the old one."""
        stored = Stored(receipt, self._context.layout.receipt(unit))
        stored.write(log)
        try:
            made.replace(stored.object)
        except OSError:
            with replacing(stored.object) as partial:
                shutil.copy2(made, partial)
        self.stored[unit] = stored
        return stored

    def restore(self, ready: Ready) -> bool:
        """Take a unit from the cache. False if its entry is gone or damaged."""
        cache, receipt = self._context.cache, ready.stored.receipt
        made = self._context.layout.scratch / f"{receipt.identity}.o"
        inputs = cache.input_sets.get(receipt.inputs) if cache else None
        if cache is None or inputs is None or not cache.take(ready.stored, made):
            return False
        self._planner.stock.input_sets.put(inputs)
        receipt = msgspec.structs.replace(receipt, mtime_ns=made.stat().st_mtime_ns)
        self._place(ready.unit, receipt, ready.stored.read_log(), made)
        return True
