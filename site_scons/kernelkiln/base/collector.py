"""Keeping Python's cycle collector away from a project's description."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """For work whose objects live until the process ends, such as modules, instances and receipts.

    The collector would walk all of them again and again as they grow in number, and once more at exit.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
