"""Files as version 1 of each format wrote them. They are never written again: every later release must open them."""

from pathlib import Path

from kernelkiln.base.quantities import GIB
from kernelkiln.frontends.usage import read_usage
from kernelkiln.library.record import read_record
from kernelkiln.state.archive import import_cache
from kernelkiln.state.learned import COMMITTED_FILE, COSTS_FILE, Learned

STORED = Path(__file__).with_name("data") / "format-1"
NAMES = [f"scale_{mode}_{block}" for mode in ("plain", "relu") for block in (128, 256)]


def test_an_export_gives_its_costs_and_no_object(tmp_path):
    assert import_cache(tmp_path, STORED / "cache.tgz", GIB) == 0
    assert Learned.read(tmp_path / COSTS_FILE) == Learned.read(STORED / COMMITTED_FILE, committed=True)


def test_costs():
    (sample,) = Learned.read(STORED / COMMITTED_FILE, committed=True).samples["mylib/scale@sm_80@13.0"]
    assert sample.instances == 4


def test_usage_logs():
    assert read_usage(STORED / "usage.log", "mylib") == {"scale_relu_256"}


def test_a_builds_record():
    assert read_record(STORED / "record.json").libraries[1].instances == NAMES
