"""The store: its entries, look-ups, locks and pruning."""

import os
import random
import tracemalloc
import zlib
from pathlib import Path

import pytest

from kernelkiln.cache import encoding, pruning
from kernelkiln.cache.action_cache import MOST_CANDIDATES, ActionCache, Query, entries_of
from kernelkiln.cache.encoding import pack, unpack
from kernelkiln.cache.locks import ActionLocks
from kernelkiln.cache.store import BLOBS, Entry, SizeCounter, Store
from kernelkiln.model.action import Action
from support.projects import write_tree

ACTION = Action([["cc"]], {"a.c": "1"}, ["object"])


@pytest.fixture
def cache(tmp_path):
    return ActionCache(Store.at(tmp_path))


def object_for(cache, header):
    (hit,) = cache.find([Query(ACTION.digest, lambda _, inputs: inputs == {"a.h": header})])
    return hit and (cache.outputs(hit) or {}).get("object")


@pytest.mark.parametrize("header", [b'{"data": 1}\n', b'{"data": 99999999999}\n', b'{"a": -1, "b": 2}\n', b""])
def test_an_entry_never_unpacks_past_its_stated_size(header):
    body = zlib.compress(header + bytes(2**25))
    data = encoding._head("key", body) + body
    tracemalloc.start()
    assert unpack("key", data) is None
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**20


@pytest.mark.parametrize("seed", range(20))
def test_an_entry_is_whole_or_nothing(seed):
    chance = random.Random(seed)
    parts = {f"part\n{number}": chance.randbytes(chance.choice([0, 1, 500])) for number in range(chance.randint(1, 4))}
    data = pack("key", parts)
    at = chance.randrange(len(data))
    assert unpack("key", data) == parts
    assert unpack("other", data) is unpack("key", data[:at]) is None
    assert unpack("key", data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]) is None


def test_a_manifest_keeps_the_newest_results_and_nothing_is_listed(cache, tmp_path, monkeypatch):
    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, lambda *_: pytest.fail("the cache was listed"))
    for version in range(MOST_CANDIDATES + 1):
        cache.put(ACTION, {"a.h": str(version)}, {"object": b"%d" % version})
    assert [object_for(cache, header) for header in ("0", "1", "7", "other")] == [None, b"1", b"7", None]
    pruning.keep_within(tmp_path, 2**20)


@pytest.mark.parametrize("position", range(4))
def test_any_damaged_entry_is_a_miss_until_it_is_written_again(cache, tmp_path, position):
    damaged = entries_of(cache.put(ACTION, {"a.h": "1"}, {"object": b"code"}))[position]
    (tmp_path / damaged.path).write_bytes((tmp_path / damaged.path).read_bytes()[:-1])
    assert object_for(cache, "1") is None
    ActionCache(cache.store).put(ACTION, {"a.h": "1"}, {"object": b"code"})
    assert object_for(ActionCache(cache.store), "1") == b"code"


@pytest.mark.parametrize("seed", range(10))
def test_pruning_keeps_the_newest_and_leaves_headroom(tmp_path, seed):
    chance, store = random.Random(seed), Store.at(tmp_path)
    entries = [Entry(BLOBS, chance.randbytes(16).hex()) for _ in range(60)]
    for age, entry in enumerate(entries):
        store.write(entry, chance.randbytes(chance.randint(100, 1000)))
        os.utime(tmp_path / entry.path, (10**6 - age,) * 2)
    size_bytes = SizeCounter(tmp_path).read()
    assert size_bytes == pruning.usage(tmp_path).size_bytes
    store.read(entries[-1])
    pruning.keep_within(tmp_path, size_bytes)
    assert all(map(store.has, entries))
    pruning.keep_within(tmp_path, size_bytes - 1)
    *kept, used = map(store.has, entries)
    assert used and kept == sorted(kept, reverse=True)
    assert 0.7 < pruning.usage(tmp_path).size_bytes / size_bytes <= pruning.PRUNED_SHARE
    assert SizeCounter(tmp_path).read() == pruning.usage(tmp_path).size_bytes


def test_pruning_removes_only_what_kernelkiln_wrote(cache, tmp_path):
    foreign = {"notes.txt", "v1/api/schema.json", "v1/train.log", "v2/blobs/ab/model.bin", "v2/results/table.csv"}
    write_tree(tmp_path, dict.fromkeys([*foreign, f"v1/steps/ab/{'ab' * 16}.step"], "text"))
    cache.put(ACTION, {}, {"object": b"code"})
    pruning.prune(tmp_path, 0)
    left = {path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()}
    assert left == set(map(Path, [*foreign, "v2/size"]))


def test_a_lock_is_on_all_its_actions_or_on_none(tmp_path):
    one, other, (a, b, c) = ActionLocks(tmp_path), ActionLocks(tmp_path), (digit * 32 for digit in "0bf")
    assert one.take("first", [b]) and not other.take("second", [a, b, c])
    assert other.are_held([a, b]) and not other.are_held([a, c])
    one.release("first")
    assert other.take("second", [a, b, c])
    other.release("second")
