"""The modules that lazy programs load by themselves. native/lazy_modules.h finds them by name, with no Python."""

import re
from pathlib import Path

from kernelkiln.base.files import write_atomic
from kernelkiln.cache.store import LAYOUT, SizeCounter

KERNEL_FILE = re.compile(rf"{LAYOUT}/kernels/[0-9a-f]{{2}}/[0-9a-f]{{32}}-[0-9a-f]{{16}}-\d+")


def write_kernel_file(cache: Path, name: str, data: bytes) -> None:
    path = cache / LAYOUT / "kernels" / name[:2] / name
    is_new = not path.exists()
    write_atomic(path, data)
    SizeCounter(cache).add(len(data) * is_new)
