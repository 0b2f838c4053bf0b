"""A cache as one file."""

import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import replacing
from kernelkiln.base.quantities import show_size
from kernelkiln.cache.action_cache import manifest_of, read_manifest
from kernelkiln.cache.pruning import ENTRY, FORMAT_1_ENTRY, entry_at, listing, usage
from kernelkiln.cache.store import MANIFESTS, Store
from kernelkiln.state.learned import COSTS_FILE, Learned

MAX_MEMBERS = 2_000_000


def _entries_in(folder: Path) -> list[str]:
    return sorted(path for path, _ in listing(folder) if ENTRY.fullmatch(path))


def export_cache(folder: Path, archive: Path) -> int:
    """Returns the number of objects written."""
    with replacing(archive) as partial, tarfile.open(partial, "w:gz", compresslevel=1, dereference=True) as tar:
        for path in (COSTS_FILE, *_entries_in(folder)):
            if (folder / path).exists():
                tar.add(folder / path, path)
    return usage(folder).instances


def _unpack(archive: Path, folder: Path, limit_bytes: int) -> None:
    """Only plain files under names that an export writes: no member's name or link can lead anywhere else."""
    total = 0
    with tarfile.open(archive, "r:*") as tar:
        for index, member in enumerate(tar):
            if member.isreg() and FORMAT_1_ENTRY.fullmatch(member.name):
                continue
            if not member.isreg() or not (ENTRY.fullmatch(member.name) or member.name == COSTS_FILE):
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


def import_cache(folder: Path, archive: Path, limit_bytes: int) -> int:
    """Returns the number of objects added. A damaged archive adds none."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="import-", dir=folder) as staging:
        try:
            _unpack(archive, Path(staging), limit_bytes)
        except (tarfile.TarError, EOFError, zlib.error) as error:
            reason = str(error).partition("\n")[0].rstrip(":")
            raise KilnError(f"{archive} is not a whole cache export ({reason}); export it again") from None
        incoming, store = Store([staging]), Store.at(folder)
        entries = list(map(entry_at, _entries_in(Path(staging))))
        if any(incoming.read(entry) is None for entry in entries):
            raise KilnError(f"{archive} holds a damaged object, so nothing was imported; export it again")
        for entry in entries:
            if entry.kind == MANIFESTS:
                both = (each for side in (incoming, store) for each in read_manifest(side.read(entry)))
                store.write(entry, manifest_of(both))
            else:
                store.write_encoded(entry, Path(staging, entry.path).read_bytes())
        Learned.read(Path(staging, COSTS_FILE)).add_to(folder / COSTS_FILE)
        return usage(Path(staging)).instances
