"""A run under `arch=`: its compilers get fewer targets, and its user is told what then fits only some GPUs."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.files import read_state, stamp, write_state
from kernelkiln.base.quantities import count, some
from kernelkiln.frontends.commands.invocation import Invocation
from kernelkiln.frontends.commands.narrowing import Narrowed, Narrowing, NoneFits
from kernelkiln.frontends.commands.record import Command
from kernelkiln.run.processes import ancestry
from kernelkiln.run.wire import Order, Request, message
from kernelkiln.settings import Settings, about_arch
from kernelkiln.toolkits import spelling
from kernelkiln.toolkits.gpus import gpu_numbers_asked_apart

FORMAT = 1
_RECORD_FILE = "narrowed.json"
# ccache would keep the object under the command that the build gave.
_FOR_CCACHE = {"CCACHE_READONLY": "1"}


def narrowing_for(settings: Settings, environ: Mapping[str, str]) -> Narrowing | None:
    if settings.arch is None:
        return None
    try:
        request = spelling.parse(settings.arch, gpus=lambda: gpu_numbers_asked_apart(environ))
        if request.every:
            raise KilnError("without it, the build has all of its own targets; drop it, or name GPUs")
    except KilnError as error:
        raise about_arch(settings, error) from None
    return Narrowing(request.targets)


class _Product(msgspec.Struct):
    """A file that holds code for only some `gpus`. If `command` is not empty, its build tool would make it again."""

    gpus: str
    stamp: list[int] | None
    command: Sequence[str] = ()


class OwnGpus:
    """One run's. Without a `narrowing`, it only watches what earlier runs have left.

    A build tool does not know that an object has fewer targets than its command. So when the same `command` is run for
    other GPUs, those objects are removed.
    """

    def __init__(self, narrowing: Narrowing | None, folder: Path, command: Sequence[str], top_pid: int) -> None:
        self.narrowing, self._file, self._command, self._top_pid = narrowing, folder / _RECORD_FILE, command, top_pid
        self._gpus, self._makes_wheel = str(narrowing or ""), False
        self._asking_again: set[int] = set()
        self._earlier: dict[str, _Product] = {}
        self._made: dict[str, _Product] = {}
        self.narrowed_files = 0
        # The files that keep all their targets, by the reason.
        self.kept_their_own: dict[str, list[str]] = defaultdict(list)
        with contextlib.suppress(msgspec.ValidationError):
            self._earlier = msgspec.convert(read_state(self._file, FORMAT).get("files", {}), dict[str, _Product])

    @property
    def variables(self) -> Mapping[str, str]:
        return _FOR_CCACHE if self.narrowing else {}

    def _unchanged(self) -> dict[str, _Product]:
        return {path: product for path, product in self._earlier.items() if stamp(path) == product.stamp}

    def _for_other_gpus(self) -> dict[str, _Product]:
        return {path: product for path, product in self._unchanged().items() if product.gpus != self._gpus}

    def remove_objects_for_other_gpus(self) -> Iterator[str]:
        """Yields what to tell the user."""
        products = self._for_other_gpus().items()
        objects = {path: each.gpus for path, each in products if each.command and [*each.command] == [*self._command]}
        for path in objects:
            with contextlib.suppress(OSError):
                os.unlink(path)
        if objects:
            removed = count(len(objects), "object")
            yield f"removed {removed} that this command had compiled only for {min(objects.values())}"

    def _narrowed(self, request: Request) -> Narrowed | None:
        assert self.narrowing
        invocation = request.invocation
        narrowed = self.narrowing.of(invocation, request.environ)
        if narrowed is None:
            return None
        around = ancestry(request.pid, invocation.cwd, self._top_pid)
        if around.launcher and (around.launcher != "ccache" or not _FOR_CCACHE.items() <= request.environ.items()):
            raise KilnError(f"{around.launcher} would keep the object as one for all targets; build without it")
        self._makes_wheel |= around.makes_wheel
        self.narrowed_files += invocation.is_heavy
        if found := invocation.source_and_output():
            source, output = found
            path = os.path.normpath(os.path.join(invocation.cwd, output or f"{Path(source).stem}.o"))
            self._made[path] = _Product(self._gpus, None, self._command if source and around.tool else ())
        return narrowed

    def would_narrow(self, request: Request) -> bool:
        with contextlib.suppress(NoneFits, KilnError, OSError, ValueError):
            return bool(self.narrowing and self.narrowing.of(request.invocation, request.environ))
        return False

    def order_for(self, request: Request) -> bytes | None:
        """The order to ask again with fewer targets. None if the command stays as it is."""
        if self.narrowing is None or request.pid in self._asking_again:
            self._asking_again.discard(request.pid)
            return None
        try:
            narrowed = self._narrowed(request)
        except NoneFits as targets:
            self._note_own(request.invocation, f"none of {', '.join(targets.names)} runs on {self._gpus}")
            return None
        except (KilnError, OSError) as error:
            self._note_own(request.invocation, explain(error).partition("\n")[0])
            return None
        if narrowed is None:
            return None
        self._asking_again.add(request.pid)
        words, variables = narrowed.words[1:], [f"{name}={text}" for name, text in narrowed.variables.items()]
        return message(Order.ASK_AS, str(len(words)), *words, str(len(variables)), *variables)

    def _note_own(self, invocation: Invocation, why: str) -> None:
        if invocation.is_heavy:
            self.kept_their_own[why].append(os.path.basename(invocation.first_source))

    def save(self, links: Iterable[Command]) -> None:
        """What is linked of such files is one too."""
        products = self._unchanged() | self._made
        for link in links if products else ():
            operands = (os.path.normpath(os.path.join(link.directory, word)) for word in link.arguments)
            output = os.path.normpath(os.path.join(link.directory, link.output))
            if part := next((products[path] for path in operands if path in products and path != output), None):
                products[output] = _Product(part.gpus, None)
        if products or self._earlier:
            self._earlier = {
                path: _Product(p.gpus, stamp(path), p.command) for path, p in products.items() if stamp(path)
            }
            with contextlib.suppress(OSError):
                write_state(self._file, FORMAT, files=msgspec.to_builtins(self._earlier))

    def lines(self) -> Iterator[str]:
        for why, names in self.kept_their_own.items():
            yield f"arch= left the targets of {some(names)} as they are: {why}"
        if self.narrowed_files and self._makes_wheel:
            yield (
                f"the wheel fits only {self._gpus}, though its name does not say so. Do not publish it; "
                "pip and uv may also keep it in their caches"
            )
        elif self.narrowed_files:
            files = count(self.narrowed_files, "file")
            yield f"arch= compiled {files} only for {self._gpus}. Clean the build before you build for other GPUs"
        elif any(product.gpus == self._gpus for product in self._earlier.values()):
            yield f"what was built here fits only {self._gpus}, and so does a wheel that is made of it"
        if left := self._for_other_gpus():
            files = some([os.path.basename(path) for path in reversed(left)], 2)
            gpus = " or ".join(sorted({product.gpus for product in left.values()}))
            yield f"an earlier run has left {files} with code only for {gpus}; clean the build to have it all"
