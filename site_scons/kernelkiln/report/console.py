"""Lines for people, from any thread."""

import contextlib
import select
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.live import Live

PREFIX = "kernelkiln: "
HELP_COLUMNS = 100


def _is_full(stream: TextIO) -> bool:
    with contextlib.suppress(OSError, TypeError, ValueError):
        return not select.select([], [stream], [], 0)[1]
    return False


def help_lines(meanings: Mapping[str, str]) -> list[str]:
    """Two columns: each name, and what it means."""
    import textwrap

    width = max(map(len, meanings), default=0) + 4
    rows = (f"  {name}".ljust(width) + meaning for name, meaning in meanings.items())
    return [textwrap.fill(row, HELP_COLUMNS, subsequent_indent=" " * width, break_on_hyphens=False) for row in rows]


class Console:
    """Where lines go. With `aside`, that is standard error, which leaves standard output to the caller's data.

    A `plain` one draws no live block, since another program writes to the terminal too.
    """

    def __init__(self, quiet: bool = False, aside: bool = False, plain: bool = False) -> None:
        self._quiet, self._aside, self._plain = quiet, aside, plain
        self._lock = threading.RLock()
        self._live: Live | None = None

    @property
    def _stream(self) -> TextIO:
        return sys.stderr if self._aside else sys.stdout

    @property
    def is_terminal(self) -> bool:
        return not self._quiet and not self._plain and self._stream.isatty()

    def _write(self, stream: TextIO, text: str) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._live and stream.isatty():
                self._live.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
                return
            # The command's compilers wait for us, so we do not wait for whoever reads our lines.
            if self._plain and _is_full(stream):
                return
            encoding = getattr(stream, "encoding", None) or "ascii"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
            stream.flush()

    def text(self, text: str) -> None:
        if not self._quiet:
            self._write(self._stream, text)

    def say(self, text: str) -> None:
        self.text(PREFIX + text)

    def data(self, text: str) -> None:
        self._write(sys.stdout, text)

    def error(self, text: str) -> None:
        self._write(sys.stderr, f"{PREFIX}error: {text}")

    def status(self, done: int, total: int, headline: str, details: list[str]) -> None:
        """Redraw the block at the foot of a terminal."""
        from rich.console import Console as RichConsole
        from rich.console import Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        top = Table.grid(padding=(0, 1))
        top.add_row(ProgressBar(total, done, width=20), Text(headline, no_wrap=True))
        with self._lock:
            if self._live is None:
                terminal = RichConsole(file=self._stream)
                self._live = Live(console=terminal, auto_refresh=False, transient=True)
                self._live.start()
                # A build that is killed could not bring the cursor back.
                terminal.show_cursor(True)
            self._live.update(Group(top, *(Text(line, "dim", no_wrap=True) for line in details)), refresh=True)

    def end_status(self) -> None:
        with self._lock:
            if self._live:
                self._live.stop()
                self._live = None
