"""Which compiles a run plans before it is asked. The planner and the pool are stand-ins that compile nothing."""

import contextlib
import os
from collections import namedtuple
from types import SimpleNamespace

import pytest

from kernelkiln.frontends.commands.command import MOST_LIGHT_BYTES, read_compile
from kernelkiln.frontends.commands.invocation import Invocation
from kernelkiln.model.assignment import StandIn
from kernelkiln.plan.admission import Capacity
from kernelkiln.run.processes import Ancestry
from kernelkiln.run.speculation import batches, speculation
from kernelkiln.run.workspaces import Asked, Caller
from support.projects import write_tree

NINJA_FILE = """\
rule cu
  command = nvcc -c $in -o $out
rule cxx
  command = g++ -c $in -o $out
rule copy
  command = cp $in $out
build made.h: copy made.in
build a.o: cu a.cu
build b.o: cu b.cu
build c.o: cu c.cu || made.h
build d.o: cu d.cu || made.h
build light.o: cxx light.cpp
build large.o: cxx large.cpp
"""


class Ninja(namedtuple("Ninja", "folder")):
    def name(self):
        return "ninja"

    def cwd(self):
        return self.folder

    def cmdline(self):
        return ["ninja"]


class Planner:
    """Its plans have those files ready that are `cached`."""

    def __init__(self):
        self.cached, self.workspace = set(), SimpleNamespace(environ={})
        self.has_costly_headers = True

    def plan(self, items):
        return SimpleNamespace(items=items, ready=[SimpleNamespace(item=i) for i in items if i.source in self.cached])


class Build:
    """`queued` has the sources that it would compile."""

    def __init__(self, engine, planner, plan, is_guess):
        self.planner, self.plan = planner, plan
        self.queued = {item.source for item in plan.items} - planner.cached
        self.want, self.has_settled = lambda _: None, lambda _: True

    def start(self, wanted):
        self.wanted = {self.plan.items[order].source for order in wanted}

    def drop_compiles(self):
        dropped, self.queued = self.queued, set()
        return [item.order for item in self.plan.items if item.source in dropped]

    def withdraw(self):
        self.queued &= self.wanted

    def objects(self, orders):
        return None


class Run:
    def __init__(self, folder):
        self.folder, self.planner = folder, Planner()
        settings, budget = (
            SimpleNamespace(shard=None, ahead=True, fuse="auto", most_members=99),
            SimpleNamespace(cluster=None, capacity=Capacity(2, 2**30)),
        )
        engine = SimpleNamespace(settings=settings, budget=budget, submitting_together=contextlib.nullcontext)
        self.speculation = speculation.Speculation(engine, folder, folder, lambda invocation, _: invocation)
        self.speculation.workspaces = SimpleNamespace(planner=lambda *_: self.planner)

    def ask(self, name, *flags, by_ninja=False, may_compile_more=True, **around):
        cwd, words = str(self.folder), [f"{self.folder}/nvcc", *flags, "-c", f"{name}.cu", "-o", f"{name}.o"]
        around = Ancestry([cwd], Ninja(cwd) if by_ninja else None, "", may_compile_more, False, False, **around)
        caller = Caller({"PATH": cwd}, StandIn(), around)
        return self.speculation.slot_of(Asked(read_compile(Invocation(cwd, words), {}), caller))

    @property
    def queued(self):
        return sorted(source for batch in self.speculation.batches for source in batch.build.queued)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def items_of(commands, _):
        return [SimpleNamespace(order=order, source=command.source) for order, command in enumerate(commands)]

    monkeypatch.setattr(batches, "items_of", items_of)
    monkeypatch.setattr(batches, "Build", Build)
    monkeypatch.setattr(speculation, "has_costly_headers", lambda _, planner: planner.has_costly_headers)
    monkeypatch.setattr(speculation, "Workspaces", lambda *_: None)
    files = dict.fromkeys(["nvcc", "g++", "a.cu", "b.cu", "c.cu", "d.cu", "light.cpp"], "")
    write_tree(tmp_path, files | {"large.cpp": "x" * (MOST_LIGHT_BYTES + 1), "build.ninja": NINJA_FILE})
    for program in ("nvcc", "g++"):
        (tmp_path / program).chmod(0o755)
    return Run(tmp_path)


def test_a_graph_gives_what_waits_for_no_more_than_the_asked_file_and_no_light_file(run):
    first = run.ask("a", by_ninja=True)
    assert (run.queued, first.batch.is_guess, first.was_planned_earlier) == (
        ["a.cu", "b.cu", "large.cpp"],
        False,
        False,
    )
    assert run.ask("b", by_ninja=True) == (first.batch, 1, True)
    assert run.ask("c", by_ninja=True).batch.build.queued == {"c.cu", "d.cu"}


def test_with_no_graph_its_neighbours_are_guessed_unless_their_objects_are_current(run):
    write_tree(run.folder, {"c.o": ""})
    os.utime(run.folder / "c.cu", (1, 1))
    slot = run.ask("b")
    assert (run.queued, slot.batch.is_guess, slot.batch.build.wanted) == (["a.cu", "b.cu", "d.cu"], True, {"b.cu"})


@pytest.mark.parametrize(("flags", "may_compile_more"), [([], False), (["-DFILE=a.cu"], True)])
def test_nothing_is_guessed_for_a_single_object_or_from_a_macro_that_names_it(run, flags, may_compile_more):
    run.ask("a", *flags, may_compile_more=may_compile_more)
    assert run.queued == ["a.cu"]


def test_a_guess_is_never_taken_for_a_command_with_other_flags(run):
    guessed = run.ask("a").batch
    other = run.ask("b", "-O2")
    assert other.batch is not guessed and not other.was_planned_earlier


def test_after_a_hit_no_guess_is_compiled_until_the_first_miss(run):
    run.planner.cached = {"a.cu", "b.cu"}
    run.ask("a")
    assert run.ask("b").was_planned_earlier and not run.queued
    assert not run.ask("c").was_planned_earlier and "c.cu" in run.queued


def test_guesses_are_given_up_when_each_file_has_flags_of_its_own(run):
    for level, name in enumerate("abc"):
        run.ask(name, f"-O{level}")
    assert run.queued == ["a.cu", "b.cu", "c.cu"]


def test_what_was_planned_for_a_tool_that_has_ended_is_dropped(run, monkeypatch):
    run.ask("a", by_ninja=True)
    monkeypatch.setattr(speculation, "is_running", lambda _: False)
    run.speculation.drop_ended_tools()
    assert run.queued == ["a.cu"]
    assert not run.ask("b").was_planned_earlier


def test_light_files_are_guessed_only_from_the_second_on_and_only_for_idle_cores(run):
    run.planner.has_costly_headers = False
    first = run.ask("a")
    assert run.queued == ["a.cu"]
    with run.speculation.waiting_for(first):
        run.ask("b")
    assert run.queued == ["a.cu", "b.cu"]
    run.ask("c")
    assert run.queued == ["a.cu", "b.cu", "c.cu", "d.cu"]


def test_make_is_not_guessed_past_its_targets(run):
    run.ask("a", goals=("a", "out/c.o"))
    assert run.queued == ["a.cu", "c.cu"]


@pytest.mark.parametrize(("text", "guessed"), [("OBJECTS = a.o d.o", "ad"), ("SOURCES = $(wildcard *.cu)", "abcd")])
def test_a_script_that_names_the_asked_file_must_name_a_guess_too(run, text, guessed):
    run.ask("a", scripts=(str(write_tree(run.folder, {"Makefile": text}) / "Makefile"),))
    assert run.queued == [f"{name}.cu" for name in guessed]
