"""Files that are not what their commands ask for, because of `arch=`, `lazy=` or `profile=dev`.

A build tool cannot know that. So between runs they are dated back, and any build makes them again. A run with the same
three variables gives them their dates back first.
"""

import contextlib
import fcntl
import os
import subprocess
import time
from collections import ChainMap
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import mtime_ns, read_state, stamp, write_state
from kernelkiln.compilers.gcc.linking import library_candidates
from kernelkiln.frontends.commands.record import Command
from kernelkiln.run.other_caches import FOR_CCACHE, FOR_INSTALLERS
from kernelkiln.run.processes import Ancestry, ancestry
from kernelkiln.run.recipe_targets import cargos_target, naming_targets, targets_above
from kernelkiln.run.wire import Request

FORMAT = 1
_RECORD_FILE, _LISTS = "narrowed.json", "narrowed-*.list"
# The second day that a zip file can hold. native/front.c has it too.
LONG_AGO_NS = 315_619_200 * 10**9
# Some file systems keep times no finer.
_COARSEST_TICK_NS = 2 * 10**9


class _Product(msgspec.Struct):
    """A file with code for only some `gpus`, a `lazy` one, or one that `is_dev`.

    `made_ns` is its real date while it has `old_ns`.
    `ninjas` are the commands of the Ninja processes that it was built under, each with its folder first.
    `targets` are what the build tools were making meanwhile.
    """

    gpus: str
    stamp: list[int] | None = None
    made_ns: int = 0
    old_ns: int = LONG_AGO_NS
    ninjas: list[tuple[str, ...]] = []
    is_dated_back: bool = True
    targets: list[str] = []
    lazy: str = ""
    is_dev: bool = False


def _set_date(path: str, date_ns: int) -> None:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            os.utime(path, ns=(date_ns, date_ns))


def _tell_ninja(products: dict[str, _Product]) -> None:
    """For a rule with `restat`, Ninja goes by the date in its log."""
    for ninja in {ninja for product in products.values() for ninja in product.ninjas}:
        (folder, *words), paths = ninja, [path for path, product in products.items() if ninja in product.ninjas]
        names = [*paths, *(os.path.relpath(path, folder) for path in paths)]
        with contextlib.suppress(OSError):
            subprocess.run([*words, "-t", "restat", *names], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)


def _renamed(path: str, source: str, since_ns: int) -> Iterator[str]:
    """What a recipe may have made of an output that is gone, as of `a.o.tmp`."""
    stems = {os.path.basename(name).partition(".")[0] for name in (path, source)}
    with contextlib.suppress(OSError):
        for entry in os.scandir(os.path.dirname(path)):
            if entry.name.partition(".")[0] in stems and entry.path != source and entry.stat().st_mtime_ns > since_ns:
                with open(entry, "rb") as stream:
                    yield from [entry.path] if stream.read(4) == b"\x7fELF" else []


class BackdatedFiles:
    """One run's, for these `gpus` or for all. Each file is in `list_file` before it is made, in case of a kill.

    `lazy` is a digest of what decides the run's lazy objects, or is empty. The build is `top_pid` and all below it.
    """

    def __init__(self, folder: Path, gpus: str, lazy: str, is_dev: bool, top_pid: int) -> None:
        self._is_dev = is_dev
        self._folder, self._gpus, self._lazy, self.top_pid = folder, gpus, lazy, top_pid
        self.list_file = folder / _LISTS.replace("*", os.urandom(8).hex())
        self._list: int | None = None
        self._began_ns = time.time_ns() - _COARSEST_TICK_NS
        self._own: dict[str, _Product] = {}
        self._sources: dict[str, str] = {}
        self._links: list[tuple[Command, bool]] = []
        self._under_scons: set[str] = set()
        # What this run has linked of an earlier one's objects for other GPUs.
        self.linked_for_others: dict[str, str] = {}
        # And of its lazy objects, and of its less optimised ones.
        self.linked_lazily: list[str] = []
        self.linked_of_dev_profile: list[str] = []
        self.has_restored = False

    @property
    def may_have_any(self) -> bool:
        return bool(self._gpus or self._lazy or self._is_dev)

    @property
    def are_any(self) -> bool:
        return bool(self._own)

    def variables(self, environ: Mapping[str, str], is_before_installers: bool) -> Mapping[str, str]:
        """What the command's environment needs."""
        if not self.may_have_any:
            return {}
        return FOR_CCACHE | naming_targets(environ) | (FOR_INSTALLERS if is_before_installers else {})

    def _recorded(self) -> dict[str, _Product]:
        """Those that nothing has made again since."""
        with contextlib.suppress(msgspec.ValidationError):
            files = read_state(self._folder / _RECORD_FILE, FORMAT).get("files", {})
            products = msgspec.convert(files, dict[str, _Product])
            return {path: product for path, product in products.items() if stamp(path) == product.stamp}
        return {}

    def _list_file_of(self, path: str) -> None:
        if self._list is None:
            self._list = os.open(self.list_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            fcntl.flock(self._list, fcntl.LOCK_EX)
        os.write(self._list, os.fsencode(path) + b"\0")

    def _date_back_for_killed_runs(self) -> None:
        for file in self._folder.glob(_LISTS):
            with contextlib.suppress(OSError), file.open("rb") as stream:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
                for path in stream.read().split(b"\0")[:-1]:
                    _set_date(os.fsdecode(path), LONG_AGO_NS)
                file.unlink()

    def open(self, may_restore: bool) -> None:
        """Dates are not restored under a tool that has read them already."""
        self._date_back_for_killed_runs()
        recorded = self._recorded()
        self._date_back({path: each for path, each in recorded.items() if not each.made_ns}, recorded)
        for path, product in recorded.items() if may_restore else ():
            with contextlib.suppress(OSError):
                if (product.gpus, product.lazy, product.is_dev) == (self._gpus, self._lazy, self._is_dev):
                    self._list_file_of(path)
                    self._own[path] = product
                    _set_date(path, product.made_ns)
        self.has_restored = bool(self._own)
        _tell_ninja(self._own)

    def _note(self, path: str, source: str, is_link: bool, around: Ancestry, targets: list[str]) -> None:
        """Before it is made. Make and Ninja link again by themselves, and a copy may depend on a link's date."""
        try:
            for each in (path, *targets):
                self._list_file_of(each)
        except OSError as error:
            raise KilnError(f"the record of such files cannot be written to {self._folder}: {error.strerror}") from None
        old_ns = max(min(LONG_AGO_NS, (mtime_ns(source) or 2 * LONG_AGO_NS) - _COARSEST_TICK_NS), 0)
        self._own[path] = _Product(
            self._gpus,
            None,
            0,
            old_ns,
            [*around.ninjas],
            not (is_link and around.tool),
            targets,
            self._lazy,
            self._is_dev,
        )
        self._sources[path] = source
        self._under_scons.update([path] if around.is_under_scons and not is_link else [])

    def note_outputs(self, request: Request, around: Ancestry) -> None:
        """Raises `KilnError` if they cannot be recorded."""
        invocation = request.invocation
        source = os.path.normpath(os.path.join(invocation.cwd, invocation.first_source))
        is_compile = invocation.is_heavy or invocation.is_light
        targets = [*targets_above(request.pid, self.top_pid), *cargos_target(request.environ)] if is_compile else []
        for output in invocation.outputs:
            self._note(os.path.normpath(os.path.join(invocation.cwd, output)), source, not is_compile, around, targets)

    def note_link(self, link: Command, request: Request) -> None:
        is_by_a_tool = self.may_have_any and bool(ancestry(request.pid, link.directory, self.top_pid).tool)
        self._links.append((link, is_by_a_tool))

    def _add_links(self, earlier: dict[str, _Product]) -> None:
        """What is linked of such files is one too."""
        for link, is_by_a_tool in self._links if earlier or self._own else ():
            known = ChainMap(self._own, earlier)
            inputs = (
                os.path.normpath(os.path.join(link.directory, name)) for name in library_candidates(link.arguments[1:])
            )
            output = os.path.normpath(os.path.join(link.directory, link.output))
            if parts := [path for path in inputs if path in known and path != output]:
                gpus, ninjas = known[parts[0]].gpus, known[parts[0]].ninjas
                lazy, is_dev = max(known[part].lazy for part in parts), any(known[part].is_dev for part in parts)
                is_linked_again = is_by_a_tool and all(map(os.path.exists, parts))
                old_ns = min(known[part].old_ns for part in parts)
                self._own[output] = _Product(gpus, None, 0, old_ns, ninjas, not is_linked_again, [], lazy, is_dev)
                self.linked_for_others |= {output: gpus} if gpus not in ("", self._gpus) else {}
                self.linked_lazily += [output] if lazy and not self._lazy else []
                self.linked_of_dev_profile += [output] if is_dev and not self._is_dev else []

    def _add_targets(self) -> None:
        """Only what this run has written: a phony target may have the name of a source."""
        for product in list(self._own.values()):
            for target in product.targets:
                if os.path.isfile(target) and (mtime_ns(target) or 0) > self._began_ns:
                    self._own[target] = msgspec.structs.replace(product, is_dated_back=True)

    def _date_back(self, products: dict[str, _Product], recorded: dict[str, _Product]) -> None:
        for path, product in products.items():
            product.made_ns = mtime_ns(path) or 0
            if product.is_dated_back:
                _set_date(path, product.old_ns)
            product.stamp = stamp(path)
        _tell_ninja({path: product for path, product in products.items() if product.is_dated_back})
        if products:
            files = {path: each for path, each in (recorded | products).items() if each.stamp}
            with contextlib.suppress(OSError):
                write_state(self._folder / _RECORD_FILE, FORMAT, files=msgspec.to_builtins(files))

    def close(self) -> None:
        """When the build is over."""
        earlier = self._recorded()
        for path, source in self._sources.items():
            for other in () if os.path.exists(path) else _renamed(path, source, self._began_ns):
                self._own[other] = msgspec.structs.replace(self._own[path])
        self._add_links(earlier)
        self._add_targets()
        # SCons goes by contents, and never looks at those of its own objects.
        for path in self._under_scons:
            Path(path).unlink(missing_ok=True)
        self._date_back(self._own, earlier)
        if self._list is not None:
            self.list_file.unlink(missing_ok=True)
            os.close(self._list)
            self._list = None
