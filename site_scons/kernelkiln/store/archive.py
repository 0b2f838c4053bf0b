"""A cache as one file."""

import re
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import file_digest, replacing
from kernelkiln.base.quantities import show_size
from kernelkiln.store.cache import LAYOUT, Cache
from kernelkiln.store.learned import COSTS_FILE, Learned
from kernelkiln.store.receipts import read_log

_ID = "[0-9a-f]{32}"
_MEMBER = re.compile(
    rf"{LAYOUT}/(?:inputs/{_ID}\.json|units/{_ID}/{_ID}\.(?:json|o|log)|steps/[0-9a-f]{{2}}/{_ID}\.step)"
    rf"|{re.escape(COSTS_FILE)}"
)
MAX_MEMBERS = 2_000_000


def export_cache(cache: Cache, archive: Path) -> int:
    """Returns the number of objects written."""
    entries = [entry for entry in cache.all_entries() if entry.object.exists()]
    paths = {cache.folder / COSTS_FILE, *cache.all_steps()}
    for entry in entries:
        paths |= {entry.path, entry.object, entry.log, cache.input_sets.folder / f"{entry.receipt.inputs}.json"}
    with replacing(archive) as partial, tarfile.open(partial, "w:gz", compresslevel=3, dereference=True) as tar:
        for path in sorted(filter(Path.exists, paths)):
            tar.add(path, path.relative_to(cache.folder).as_posix())
    return len(entries)


def _unpack(archive: Path, folder: Path, limit_bytes: int) -> None:
    """Only plain files under names that an export writes: no member's name or link can lead anywhere else."""
    total = 0
    with tarfile.open(archive, "r:*") as tar:
        for index, member in enumerate(tar):
            if not member.isreg() or not _MEMBER.fullmatch(member.name):
                raise KilnError(
                    f"{archive} holds '{member.name[:200]}', which no cache export does; nothing was imported"
                )
            total += member.size
            if total > limit_bytes or index >= MAX_MEMBERS:
                raise KilnError(
                    f"{archive} unpacks to more than the cache's {show_size(limit_bytes)}; raise cache_size="
                )
            source = tar.extractfile(member)
            assert source
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / member.name).open("wb") as target:
                shutil.copyfileobj(source, target)


def import_cache(cache: Cache, archive: Path, limit_bytes: int) -> int:
    """Returns the number of objects added. A damaged archive adds none."""
    cache.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="import-", dir=cache.folder) as staging:
        try:
            _unpack(archive, Path(staging), limit_bytes)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            reason = str(error).partition("\n")[0].rstrip(":")
            raise KilnError(f"{archive} is not a whole cache export ({reason}); export it again") from None
        incoming = Cache(Path(staging))
        sound = []
        for entry in incoming.all_entries():
            inputs = incoming.input_sets.get(entry.receipt.inputs)
            if inputs is None or not entry.object.exists() or file_digest(entry.object) != entry.receipt.sha256:
                raise KilnError(f"{archive} holds a damaged object, so nothing was imported; export it again")
            sound.append((entry, inputs))
        for entry, inputs in sound:
            cache.put(entry.receipt, entry.object, inputs, read_log(entry))
        # A step is checked whenever it is read.
        for step in incoming.all_steps():
            with replacing(cache.steps / step.relative_to(incoming.steps)) as partial:
                step.replace(partial)
        Learned.read(incoming.folder / COSTS_FILE).add_to(cache.folder / COSTS_FILE)
    return len(sound)
