"""What SCons' nodes do. Each returns an exit status, and reports its own failure."""

import atexit
import threading
from collections.abc import Callable

from kernelkiln.base.errors import KilnError
from kernelkiln.driver import interface
from kernelkiln.driver.build import Build
from kernelkiln.driver.link import Library, Linker, libraries
from kernelkiln.driver.planning import Plan
from kernelkiln.driver.reuse import Ready
from kernelkiln.plan.model import Unit
from kernelkiln.report.console import Console
from kernelkiln.report.failures import describe_error, situation_of
from kernelkiln.report.progress import Progress
from kernelkiln.scons.interrupts import interrupts


class Actions:
    def __init__(self, plan: Plan, console: Console, keep_going: bool) -> None:
        self.plan, self._console, self._keep_going = plan, console, keep_going
        self._progress = Progress(plan, console)
        self._interrupted = interrupts()
        self.build = Build(plan, self._progress, keep_going, self._interrupted)
        self.linker = Linker(plan)
        self.libraries = libraries(plan)
        self.headers = interface.header_files(plan)
        self._started = False
        self._first_failure = threading.Lock()

    def guarded(self, work: Callable[[], object]) -> int:
        try:
            return int(work() is False)
        except (KilnError, OSError) as error:
            self._console.error(describe_error(error, situation_of(self.plan.context)))
            return 1

    def open(self) -> None:
        self.build.clear_leftovers()
        atexit.register(self._close)

    def _close(self) -> None:
        self.guarded(self.build.close)
        if self._started:
            self._progress.finish(self._interrupted())

    def queue(self) -> None:
        """All units enter the pool together, however few threads SCons has."""
        # Files under `sources` may include the generated headers.
        interface.write_files(self.headers)
        self.build.start()
        self._started = True

    def wait(self, unit: Unit) -> bool:
        """After an error or Ctrl-C every waiting unit backs out. SCons would report each, so only one admits it."""
        return self.build.wait(unit) or not (self._keep_going or self._first_failure.acquire(blocking=False))

    def link(self, library: Library) -> bool:
        context, objects = self.plan.context, self.build.objects(library.instances)
        if objects is None:
            return False
        if not self.linker.is_current(library, objects):
            self.linker.link(library, objects, self._console.text if context.settings.verbose else lambda _: None)
            self._console.text(f"linked {context.argument(library.path)}")
        return True

    def _contents(self) -> dict[Library, list[Ready]]:
        return {library: self.build.objects(library.instances) or [] for library in self.libraries}

    def package_is_current(self) -> bool:
        files = interface.package_files(self.plan, self._contents())
        return interface.are_current(files) and (self.plan.context.layout.package / "_lib").exists()

    def finish_package(self) -> None:
        interface.finish_package(self.plan, self._contents())

    def pack_wheel(self) -> None:
        from kernelkiln.package.wheels import make_wheels

        context = self.plan.context
        for wheel in make_wheels(context.project, context.layout.build, context.root / "dist"):
            self._console.say(f"wrote {context.argument(wheel)}")
