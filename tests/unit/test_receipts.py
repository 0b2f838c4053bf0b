"""The index of a folder's receipts is used only while it is current."""

import os

import pytest

from kernelkiln.model.receipt import Receipt, Stored
from kernelkiln.state.receipts import read_receipts, update_index, write_receipt

KEY = "0" * 8


def write(folder, name):
    fields = {"recipe": KEY, "inputs": KEY, "sha256": KEY, "size_bytes": 1, "seconds": 1, "peak_bytes": 1}
    receipt = Receipt(format=2, parts={}, arch="sm_80", members={name: KEY}, **fields)
    write_receipt(Stored(receipt, folder / f"{name}.json"), "")


def names(folder, index):
    return [stored.receipt.name for stored in read_receipts(folder, index)]


@pytest.fixture
def indexed(tmp_path):
    """The one receipt is then emptied in place, so that only the index still has it."""
    folder, index = tmp_path / "objects", tmp_path / "index.json"
    write(folder, "a")
    os.utime(folder, ns=(0, 0))
    update_index(folder, index, has_written=True)
    os.utime(index, ns=(0, folder.stat().st_ctime_ns + 1))
    (folder / "a.json").write_text("")
    assert names(folder, index) == ["a"]
    return folder, index


def test_a_new_receipt_outdates_the_index(indexed):
    write(indexed[0], "b")
    assert names(*indexed) == ["b"]


def test_an_index_that_is_no_newer_than_the_folder_is_not_trusted(indexed):
    folder, index = indexed
    os.utime(index, ns=(0, folder.stat().st_ctime_ns))
    assert names(folder, index) == []


@pytest.mark.parametrize("text", ["", "[]", '{"stamp": [1]', '{"stamp": [], "receipts": {"a.json": {}}}'])
def test_a_damaged_index_is_ignored(indexed, text):
    write(indexed[0], "a")
    indexed[1].write_text(text)
    assert names(*indexed) == ["a"]
