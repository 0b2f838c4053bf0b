"""Parcels, the digests of texts, shares, deadlines, and the variables of a shared cache."""

import random
from pathlib import Path

import pytest
from kernelkiln.model.parcel import pack, unpack
from kernelkiln.sharing.folders import NamedFolders
from kernelkiln.state.claims import Claims

from kernelkiln.base.errors import KilnError
from kernelkiln.base.quantities import parse_seconds
from kernelkiln.cache.remote import connection
from kernelkiln.frontends.commands.wrappers import only_passes_on
from kernelkiln.model.assignment import Assignment
from kernelkiln.model.items import Item, Kind, Recipe
from kernelkiln.plan.costs import Cost
from kernelkiln.plan.pack import Group
from kernelkiln.plan.shard import deal
from kernelkiln.schedule.deadline import Deadline
from kernelkiln.settings import read_settings
from kernelkiln.sharing.reuse.texts import TextDigest


@pytest.mark.parametrize("seed", range(20))
def test_a_parcel_is_whole_or_nothing(seed):
    chance = random.Random(seed)
    parts = {f"part\n{number}": chance.randbytes(chance.choice([0, 1, 500])) for number in range(chance.randint(1, 4))}
    data = pack("key", parts)
    at = chance.randrange(len(data))
    assert unpack("key", data) == parts
    assert unpack("other", data) is unpack("key", data[:at]) is None
    assert unpack("key", data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]) is None


def digest_of(*texts, fleeting=()):
    places = {"@tree": "/t", "@packages0": "/t/venv"}
    found = TextDigest(NamedFolders(Assignment((), "", places=places, movable=list(places), fleeting=fleeting)))
    for text in texts:
        found = found.plus(text)
    return found


def spelled(lines, chance):
    """(file, line, code) as a preprocessor may write them: a gap is empty lines or a marker."""
    pieces, at = [], None
    for file, line, code in lines:
        if at and at[0] == file and line - at[1] < 8:
            pieces[-1] += "\n" * (line - at[1] - 1) + f"{code}\n"
        else:
            early = chance.randrange(min(line, 3))
            pieces.append(f'# {line - early} "{file}"{chance.choice(["", " 1", " 2"])}\n' + "\n" * early + f"{code}\n")
        at = file, line
    return pieces


@pytest.mark.parametrize("seed", range(40))
def test_a_texts_digests_depend_on_its_code_and_positions_alone(seed):
    chance, lines, line = random.Random(seed), [], 0
    for number in range(30):
        line += chance.choice([1, 1, 2, 20])
        lines.append((chance.choice(["a.h", "a.h", "b.h"]), line, f"int x{number};"))
    whole, cut = digest_of("".join(spelled(lines, chance))), digest_of(*spelled(lines, chance))
    assert (whole.loose, whole.exact) == (cut.loose, cut.exact)
    at = chance.randrange(len(lines))
    moved = digest_of(*spelled([(f, n + 9 * (i >= at), code) for i, (f, n, code) in enumerate(lines)], chance))
    assert moved.loose == whole.loose and moved.exact != whole.exact
    lines[at] = (*lines[at][:2], "int other;")
    assert digest_of(*spelled(lines, chance)).loose != whole.loose


def test_only_fleeting_folders_are_left_out_of_a_digest_and_the_inner_folder_counts():
    folders = NamedFolders(Assignment((), "", places={"@tree": "/t", "@env": "/t/venv"}, movable=["@tree", "@env"]))
    assert folders.named_in('"/t/venv/a.h" "/t2/b.h"') == {"@env"}
    assert digest_of('"/t/venv/a"', fleeting=["@tree"]).loose == digest_of('"/t/venv/a"').loose
    assert digest_of('"/t/venv/a"', fleeting=["@packages0"]).loose != digest_of('"/t/venv/a"').loose


def family(size, fixed_seconds, own_seconds):
    recipe = Recipe("", "", Kind.CUDA_FILE, (), ())
    return Group(tuple(Item("", recipe, "", order) for order in range(size)), Cost(fixed_seconds, own_seconds, 1, 1))


@pytest.mark.parametrize("seed", range(20))
def test_every_file_is_dealt_once(seed):
    chance = random.Random(seed)
    groups = [family(chance.randint(1, 40), chance.uniform(1, 90), chance.uniform(0.1, 30)) for _ in range(6)]
    dealt = [item for share in deal(groups, chance.randint(1, 9)) for item in share]
    assert len(dealt) == len(set(dealt)) == sum(len(group.members) for group in groups)


def test_a_family_stays_together_only_where_that_saves_work():
    shares = deal([family(8, 90, 4) for _ in range(4)], 4)
    assert [(len(share), len({item.recipe for item in share})) for share in shares] == [(8, 1)] * 4
    shares = deal([family(8, 1, 30) for _ in range(4)], 4)
    assert [(len(share), len({item.recipe for item in share})) for share in shares] == [(8, 4)] * 4
    assert list(map(len, deal([family(8, 90, 4)], 4))) == [2] * 4


def test_a_claim_is_on_all_its_keys_or_on_none(tmp_path):
    one, other, (a, b, c) = Claims(tmp_path / "claims"), Claims(tmp_path / "claims"), (digit * 32 for digit in "0bf")
    assert one.take("first", [b]) and not other.take("second", [a, b, c])
    assert other.are_held([a, b]) and not other.are_held([a, c])
    one.release("first")
    assert other.take("second", [a, b, c])
    other.release("second")


def test_a_store_whose_every_answer_is_slow_is_given_up(monkeypatch):
    now = [0.0]

    class Slow:
        def get(self, key):
            now[0] += 2
            yield b"data"

    monkeypatch.setattr(connection.time, "monotonic", lambda: now[0])
    store = connection.Connection(Slow, may_write=False)
    assert [store.get("key") for _ in range(5)] == [b"data"] * 3 + [b""] * 2
    assert "too slow" in store.trouble


@pytest.mark.parametrize("text, seconds", [("5h", 18000), ("1H30M", 5400), ("90 min", 5400), ("1.5 hours", 5400)])
def test_durations(text, seconds):
    assert parse_seconds(text) == seconds


@pytest.mark.parametrize(
    "name, text, advice",
    [
        ("cache", "https://me:secret@host/x", "write remote_cache=https://host/x"),
        ("cache", "S3://bucket", "remote_cache="),
        ("remote_cache", "redis://me:secret@host", "s3://"),
        ("remote_cache", "https://me:sec/ret@host/x", "percent-encoded"),
        ("remote_cache", "az://container/x?sig=secret", "its own variables"),
        ("remote_cache", "s3:/bucket", "s3://bucket/folder"),
        ("deadline", "300", "5h"),
        ("deadline", "0s", "no time"),
    ],
)
def test_a_wrong_value_is_refused_without_its_credential(name, text, advice):
    with pytest.raises(KilnError, match=advice) as error:
        read_settings({name: text}, {}, None, Path("/"))
    assert "sec" not in str(error.value)


def test_a_credential_is_in_nothing_that_is_shown():
    environ = {"KERNELKILN_REMOTE_CACHE": "https://me:secret@one/x"}
    settings = read_settings({"remote_cache": "https://me:secret@two/x"}, environ, None, Path("/"))
    assert settings.overridden and "secret" not in str([settings.given, settings.overridden])


@pytest.mark.parametrize(
    "lines, passes_on",
    [
        ('# gcc\nexec /usr/bin/gcc "$@"\n', True),
        ('case " $* " in *" -E "*) ;; *" -c "*) echo x >> /log;; esac\nexec /usr/bin/gcc "$@"\n', True),
        ('exec /usr/bin/gcc -O2 "$@"\n', False),
        ('set -- -O2 "$@"\nexec /usr/bin/gcc "$@"\n', False),
        ('echo "$@" >> /commands\nexec /usr/bin/gcc "$@"\n', False),
        ('case "$*" in *a.c*) export CPATH=/x;; esac\nexec /usr/bin/gcc "$@"\n', False),
        ('/usr/bin/gcc "$@"\nstrip a.o\n', False),
    ],
)
def test_which_wrappers_only_pass_their_arguments_on(tmp_path, lines, passes_on):
    (tmp_path / "gcc").write_text(f"#!/bin/sh\n{lines}")
    assert only_passes_on(str(tmp_path / "gcc")) == passes_on


def test_a_deadline_is_cautious_only_once_the_run_has_got_somewhere():
    deadline, guess = Deadline.after(110, spent_seconds=10), Cost(200, 10, 1, 1)
    measured = Cost(50, 10, 1, 1, measured=True)
    assert [deadline.most_members(measured, 0), deadline.most_members(measured, 45)] == [5, 0]
    assert [deadline.most_members(guess, 0), deadline.most_members(guess, 100)] == [1, 0]
    deadline.has_progress = True
    assert [deadline.most_members(measured, 0), deadline.most_members(guess, 0)] == [3, 0]
