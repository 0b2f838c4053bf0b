"""Files as version 1 of each format wrote them. They are never written again: every later release must open them."""

from pathlib import Path

from kernelkiln.state.cache import Cache

from kernelkiln.base.quantities import GIB
from kernelkiln.frontends.manifest.project import load_project
from kernelkiln.frontends.manifest.usage import read_usage
from kernelkiln.library.record import read_record
from kernelkiln.report.measures import Measures
from kernelkiln.state.archive import import_cache
from kernelkiln.state.journal import read_journal
from kernelkiln.state.learned import COMMITTED_FILE, COSTS_FILE, Learned

STORED = Path(__file__).with_name("data") / "format-1"
NAMES = [f"scale_{mode}_{block}" for mode in ("plain", "relu") for block in (128, 256)]


def test_a_cached_unit_still_belongs_to_its_manifest(tmp_path, expanded):
    cache = Cache(tmp_path / "cache")
    assert import_cache(cache, STORED / "cache.tgz", GIB) == 1
    (entry,) = cache.all_entries()
    assert entry.receipt.members == {i.name: i.key for i in expanded(load_project(STORED), "8.0").instances}
    assert "kernels/scale/scale.cuh" in cache.input_sets.get(entry.receipt.inputs)
    assert cache.take(entry, tmp_path / "unit.o")
    assert Learned.read(cache.folder / COSTS_FILE) == Learned.read(STORED / COMMITTED_FILE, committed=True)


def test_costs():
    (sample,) = Learned.read(STORED / COMMITTED_FILE, committed=True).samples["mylib/scale@sm_80@13.0"]
    assert sample.instances == 4


def test_usage_logs():
    assert read_usage(STORED / "usage.log", "mylib") == {"scale_relu_256"}


def test_a_builds_record_and_journal():
    assert read_record(STORED / "record.json").libraries[1].instances == NAMES
    assert [job.members for job in read_journal(STORED / "journal.json").jobs] == [NAMES]
    assert list(Measures(read_journal(STORED / "journal.json")).by_step) == ["whole compile"]
