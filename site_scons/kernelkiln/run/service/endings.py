"""How the service's loop hears that the pool's thread is done with an item."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kernelkiln.engine.engine import Engine
from kernelkiln.executors.interfaces import GuestCompiler, WorkerCompiler
from kernelkiln.model.items import Item, Unit
from kernelkiln.model.outcome import Ending
from kernelkiln.schedule.events import Ended, Event, Failed, MemberCompiled, Restored
from kernelkiln.schedule.jobs import Ticket
from kernelkiln.schedule.priority import Priority


class Endings:
    """It listens to the engine. Only those who wait for an item are woken."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting: dict[Item, set[asyncio.Event]] = defaultdict(set)
        self.failures: dict[Item, Failed] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, Failed):
            self.failures |= dict.fromkeys(event.culprits, event)
            self._loop.call_soon_threadsafe(self._wake, event.culprits)
        elif isinstance(event, Restored) or (isinstance(event, Ended) and event.attempt.ending is Ending.COMPILED):
            self._loop.call_soon_threadsafe(self._wake, event.unit.members)
        elif isinstance(event, MemberCompiled):
            self._loop.call_soon_threadsafe(self._wake, [event.item])

    def _wake(self, items: Sequence[Item]) -> None:
        for item in items:
            for ending in self._waiting.pop(item, ()):
                ending.set()

    @contextlib.contextmanager
    def of(self, item: Item) -> Iterator[asyncio.Event]:
        """An event that is set when the item is compiled or has failed for good, from now on."""
        ending = asyncio.Event()
        self._waiting[item].add(ending)
        try:
            yield ending
        finally:
            self._waiting.get(item, set()).discard(ending)

    async def run_early(self, engine: Engine, compiler: WorkerCompiler | GuestCompiler, item: Item) -> None:
        """Put one item into the pool, and return when it has ended. A build tool waits for it, so it goes early."""
        ticket = Ticket(Unit((item,)))
        with self.of(item) as ending:
            engine.submit(compiler, [(ticket, [ticket.unit], Priority.BLOCKS_A_TOOL)])
            await ending.wait()
