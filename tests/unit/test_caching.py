"""Shares, deadlines, wrappers, and the variables of a shared cache."""

import random
from pathlib import Path

import pytest

from kernelkiln.base.errors import KilnError
from kernelkiln.base.quantities import parse_seconds
from kernelkiln.cache.remote import connection
from kernelkiln.frontends.commands.wrappers import only_passes_on
from kernelkiln.model.items import Item, Kind, Recipe
from kernelkiln.plan.costs import Cost
from kernelkiln.plan.pack import Group
from kernelkiln.plan.shard import deal
from kernelkiln.schedule.deadline import Deadline
from kernelkiln.settings import read_settings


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


def test_a_store_whose_every_answer_is_slow_is_left_alone_for_a_while(monkeypatch):
    now = [0.0]

    class Slow:
        def log_in(self):
            pass

        def get(self, key):
            now[0] += 2
            yield b"data"

    monkeypatch.setattr(connection.time, "monotonic", lambda: now[0])
    store = connection.Connection(Slow)
    assert [store.get("key") for _ in range(5)] == [b"data"] * 3 + [b""] * 2
    assert "too slow" in store.trouble
    now[0] += connection.FIRST_REST_SECONDS
    assert store.get("key") == b"data"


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
