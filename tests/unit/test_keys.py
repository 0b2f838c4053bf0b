"""What decides whether a result is reused: actions, the path map, the observer's log, inputs and texts."""

import os
import random
import time

import pytest

from kernelkiln.base.files import link_atomic
from kernelkiln.cache.digests import CHANGED_MEANWHILE, FileDigests
from kernelkiln.cache.inputs import ABSENT, InputStates, Naming, merged
from kernelkiln.cache.observer import READS_STREAM, UNOBSERVED, USES_CLOCK, parse_log
from kernelkiln.cache.paths import PathMap
from kernelkiln.cache.snapshot import CHANGED_FILE, take_snapshot
from kernelkiln.compilers.gcc.flags import parse_host, prefix_maps, with_host_paths
from kernelkiln.compilers.nvcc import flags
from kernelkiln.model.action import Action
from kernelkiln.model.observation import UNSEEN_FILE, Observation, Seen
from kernelkiln.model.path_use import PathUse
from kernelkiln.sharing.reuse.texts import FIRST_LINE, Text
from support.projects import write_tree

PATHS = PathMap("/t/build", {"@tree": "/t", "@packages0": "/t/venv"})
LATER_NS = time.time_ns() + 3600 * 10**9


def test_each_field_of_an_action_is_in_its_digest_and_no_order_of_a_table_is():
    action = Action([["cc", "-c"]], {"a": "1", "b": "2"}, ["o"], {"X": "1"}, {"os": "linux"})
    others = [
        action._replace(commands=[["cc -c"]]),
        action._replace(commands=[["cc"], ["-c"]]),
        action._replace(inputs={"a": "2", "b": "1"}),
        action._replace(outputs=["p"]),
        action._replace(environ={}),
        action._replace(environ=action.platform, platform=action.environ),
    ]
    assert len({each.digest for each in (action, *others)}) == 1 + len(others)
    assert action._replace(inputs={"b": "2", "a": "1"}, commands=(("cc", "-c"),)).digest == action.digest


@pytest.mark.parametrize("seed", range(30))
def test_a_portable_path_gives_back_every_character(seed):
    chance = random.Random(seed)
    for _ in range(50):
        path = "".join(
            chance.choices(["/t", "/venv", "/", "2", "..", "@tree", "@", "$PATH", "a"], k=chance.randint(1, 5))
        )
        assert PATHS.spelled(PATHS.portable(path)) == path


def test_the_inner_root_counts_and_a_longer_name_is_another_folder():
    assert list(map(PATHS.portable, ["/t/venv/a.h", "/t/venv2/a.h", "/t2/a.h"])) == [
        "@packages0/a.h",
        "@tree/venv2/a.h",
        "/t2/a.h",
    ]


def test_messages_name_the_folder_of_the_build_that_prints_them():
    said = "\x1b[01m\x1b[K/t/a.c:1: warning, from /t/venv/b.h and /other/t/c.h"
    moved = PathMap("/u", {"@tree": "/u", "@packages0": "/env"}).spelled_messages(PATHS.portable_messages(said))
    assert moved == "\x1b[01m\x1b[K/u/a.c:1: warning, from /env/b.h and /other/t/c.h"


@pytest.mark.parametrize(
    ("word", "only_locates"),
    [
        *((word, True) for word in ("-I/t/i", "-isystem/t/i", "--sysroot=/t/root", "-ffile-prefix-map=/t=.")),
        *((word, False) for word in ('-DDATA="/t/share"', "-frandom-seed=/t/a", "-ffile-prefix-map=/x=/t/y")),
    ],
)
def test_only_a_path_that_locates_a_file_leaves_a_key(word, only_locates):
    for_nvcc = flags.with_paths(flags.parse(["-Xcompiler", flags.tool_word(word)]), PATHS.portable)
    for (key,) in (with_host_paths(parse_host([word]), PATHS.portable), for_nvcc):
        assert ("/t" not in key.replace("@tree", "")) == only_locates


def log_of(*records):
    return b"".join(f"{record[0]}\1{record[1:]}\0".encode() for record in ("X/bin/cc", *records))


def test_a_compiles_own_files_are_no_inputs():
    log = log_of("Ra.c", "Mtmp.s", "Wtmp.s", "Rtmp.s", "Rscratch/x", "Rscratch2/x", "R/proc/cpuinfo", "Ma.h")
    observed = parse_log(log, "/cwd", own=["scratch"])
    assert observed.seen == {("X", "/bin/cc"), ("R", "a.c"), ("R", "scratch2/x"), ("M", "a.h")}
    assert not observed.flaw


@pytest.mark.parametrize(
    ("records", "flaw"),
    [
        (["+/bin/as", "X/bin/as"], ""),
        (["+/bin/as", "-/bin/as"], ""),
        (["+/bin/as"], UNOBSERVED),
        (["+static/as", "X/bin/as"], UNOBSERVED),
        (["T"], USES_CLOCK),
        (["R/dev/stdin"], READS_STREAM),
        (["R/proc/self/fd/3"], READS_STREAM),
    ],
)
def test_what_the_log_cannot_account_for_is_a_flaw(records, flaw):
    assert parse_log(log_of(*records), "/cwd").flaw == flaw
    assert parse_log(b"", "/cwd").flaw == UNOBSERVED


def test_a_depfile_shows_what_the_observer_has_missed(tmp_path):
    write_tree(tmp_path, {"a.h": "", "b.h": ""})
    observed = Observation([(Seen.READ, "./a.h")])
    observed.check_against(["a.h"], str(tmp_path))
    assert not observed.flaw
    observed.check_against(["b.h"], str(tmp_path))
    assert observed.flaw == UNSEEN_FILE


def states_in(folder, relocatable=(), words=(), **environ):
    paths = PathMap(folder, {"@tree": str(folder)}, relocatable)
    return InputStates(paths, environ, FileDigests(), prefix_maps(parse_host(words)))


@pytest.mark.parametrize("seed", range(20))
def test_inputs_hold_until_one_thing_that_was_seen_changes(tmp_path, seed):
    write_tree(tmp_path, {"read.h": "1", "found": "", "listed/one": "", "other.h": "", "bin/as": "1"})
    (tmp_path / "bin/as").chmod(0o755)
    seen = ["Rread.h", "Ffound", "Mnear/deep/a.h", "Dlisted", "VCPATH", "VTMPDIR", f"X{tmp_path}/bin/as"]
    environ = {"PATH": f"{tmp_path}/first:{tmp_path}/bin"}
    observed = Observation((each[0], each[1:]) for each in seen)
    inputs, flaw = take_snapshot(states_in(tmp_path, **environ), observed, LATER_NS)
    write_tree(tmp_path, {"other.h": "new", "found": "new", "listed/one": "new"})
    assert not flaw and states_in(tmp_path, **environ, TMPDIR="/x", HOME="/y").all_hold(inputs)
    name = ["read.h", "near/deep/a.h", "listed/two", "bin/as", "first/as", "found", "CPATH"][seed % 7]
    if name == "found":
        os.unlink(tmp_path / name)
    elif name == "CPATH":
        environ[name] = "x"
    else:
        write_tree(tmp_path, {name: random.Random(seed).randbytes(4)})
        (tmp_path / name).chmod(0o755)
    assert not states_in(tmp_path, **environ).all_hold(inputs)


def test_a_file_that_is_newer_than_its_compile_is_a_flaw(tmp_path):
    began_ns = time.time_ns() - 10**9
    write_tree(tmp_path, {"a.h": ""})
    assert take_snapshot(states_in(tmp_path), Observation([(Seen.READ, "a.h")]), began_ns).flaw == CHANGED_FILE


def test_a_file_that_changes_between_its_status_and_its_digest_is_a_flaw(tmp_path):
    states = states_in(write_tree(tmp_path, {"a.h": "old"}))
    states.kind(f"{tmp_path}/a.h")
    write_tree(tmp_path, {"a.h": "newer"})
    assert take_snapshot(states, Observation([(Seen.READ, "a.h")]), LATER_NS).flaw == CHANGED_FILE


def test_steps_that_disagree_on_an_input_match_nothing():
    assert merged({"a": "file", "b": "1"}, {"a": "2", "b": "file"}) == {"a": "2", "b": "1"}
    assert merged({"a": "1", "b": ABSENT}, {"a": "2", "b": "file"}) == dict.fromkeys("ab", CHANGED_MEANWHILE)


@pytest.mark.parametrize("how", Naming)
def test_a_named_folder_may_move_only_if_it_is_relocatable_or_mapped(how):
    def holds(relocatable=(), flag="-O2"):
        first, second = (states_in(folder, relocatable, [flag.replace("@", folder)]) for folder in ("/one", "/two"))
        return second.all_hold(first.naming(["@tree"], how))

    assert not holds()
    assert holds(relocatable=["@tree"]) == (how is not Naming.TEXT)
    assert holds(flag="-ffile-prefix-map=@=.") == (how in (Naming.MACRO, Naming.DEBUG))
    assert holds(flag="-fdebug-prefix-map=@=.") == (how is Naming.DEBUG)


def text_of(first, *more, use=PathUse(), folder="/t", spelled=()):  # noqa: B008
    text = Text(first, f"{folder}/a.cu", states_in(folder), use, spelled, None)
    for part in more:
        text = text.plus(part, f"{folder}/a.cu")
    return text


def preprocessed(lines, chance):
    """(file, line, code) as a preprocessor may write them: a gap is empty lines or a marker."""
    parts, at = [], None
    for file, line, code in lines:
        if at and at[0] == file and line - at[1] < 8:
            parts[-1] += "\n" * (line - at[1] - 1) + f"{code}\n"
        else:
            early = chance.randrange(min(line, 3))
            parts.append(f'# {line - early} "{file}"\n' + "\n" * early + f"{code}\n")
        at = file, line
    return parts


@pytest.mark.parametrize("seed", range(40))
def test_texts_have_one_digest_exactly_if_their_front_ends_are_given_the_same(seed):
    chance, lines, line = random.Random(seed), [], 0
    for number in range(30):
        line += chance.choice([1, 1, 2, 20])
        lines.append((chance.choice(["a.h", "a.h", "b.h"]), line, f"int x{number};"))
    at = chance.randrange(len(lines))
    moved = [(file, line + 9 * (index >= at), code) for index, (file, line, code) in enumerate(lines)]
    edited = [*lines[:at], (*lines[at][:2], "int other;"), *lines[at + 1 :]]
    whole = text_of("".join(preprocessed(lines, chance)))
    # A fused unit's text is put together from parts.
    for other, when_renumbered, with_real_lines in ((lines, True, True), (moved, True, False), (edited, False, False)):
        text = text_of(*preprocessed(other, chance))
        for is_renumbered, is_same in ((True, when_renumbered), (False, with_real_lines)):
            assert (text.digest(is_renumbered) == whole.digest(is_renumbered)) == is_same
            assert (text.whole(is_renumbered) == whole.whole(is_renumbered)) == is_same
    assert whole.with_real_positions(f"a.h({FIRST_LINE + at}): error") == f"a.h({lines[at][1]}): error"


@pytest.mark.parametrize("code", ["int a = __builtin_LINE();", 'auto a = R"(x\n\ny)";'])
def test_code_that_can_tell_its_lines_keeps_them(code):
    text = text_of(f'# 5 "a.cu"\n{code}\n')
    assert text.needs_lines and f'# 5 "a.cu"\n{code}\n' in text.whole(is_renumbered=False)
    assert not text_of('# 5 "a.cu"\nint a;\n').needs_lines
    assert text_of('# 5 "a.cu"\nint a;\n', use=PathUse(has_device_debug_information=True)).needs_lines


def test_a_folder_in_code_is_an_input_and_part_of_the_text_if_something_spells_it():
    def in_folder(folder, spelled=()):
        return text_of(f'# 1 "{folder}/a.cu"\nauto a = "{folder}/a.cu";\n', folder=folder, spelled=spelled)

    assert in_folder("/one").digest(True) == in_folder("/two").digest(True)
    assert in_folder("/one").named_folders != in_folder("/two").named_folders
    assert in_folder("/one", ["@tree"]).digest(True) != in_folder("/two", ["@tree"]).digest(True)
    assert not text_of('# 1 "/t/a.cu"\nint a;\n').named_folders


@pytest.mark.parametrize("seed", range(20))
def test_an_input_is_the_file_that_the_kernel_would_open(tmp_path, seed):
    chance, top = random.Random(seed), tmp_path.resolve() / "1/2/3/4"

    def any_path():
        words = chance.choices(["a", "b", "f", "l", "m", ".", ".."], k=chance.randint(1, 3))
        return chance.choice(["", f"{top}/"]) + "/".join(words)

    for folder in (top, top / "a", top / "b", top / "a/b"):
        folder.mkdir(parents=True)
        (folder / "f").write_text(str(folder))
        for name in "lm":
            (folder / name).symlink_to(chance.choice([any_path(), "f", ".."]))
    states = InputStates(PathMap(top, {}), {}, FileDigests())
    for path in (os.path.join(top, any_path()) for _ in range(300)):
        assert states.kind(path) == ("file" if os.path.isfile(path) else "folder" if os.path.isdir(path) else "absent")
        if os.path.exists(path):
            content, _, target = states.contents(path).partition(" ")
            assert content == states.contents(os.path.realpath(path))
            assert (target or os.path.normpath(path)) == os.path.realpath(path)


_EDITS = {
    "rewrite": lambda root: (root / "real/a.h").write_text("other"),
    "remove": lambda root: (root / "real/a.h").unlink(),
    "add": lambda root: (root / "real/new.h").write_text(""),
    "make a program": lambda root: (root / "real/a.h").chmod(0o755),
    "turn a link": lambda root: link_atomic(root / "link", "second"),
    "swap folders": lambda root: ((root / "real").rename(root / "old"), (root / "second").rename(root / "real")),
    "give a link its target": lambda root: (root / "later").write_text(""),
}


@pytest.mark.parametrize("edit", [None, *_EDITS])
def test_an_earlier_look_at_the_files_counts_only_while_a_new_one_would_agree(tmp_path, monkeypatch, edit):
    monkeypatch.setattr("kernelkiln.cache.digests.SETTLE_NS", 0)
    root = write_tree(tmp_path, {"real/a.h": "a", "second/a.h": "b"})
    (root / "link").symlink_to("real")
    (root / "loose").symlink_to("later")
    names = ["link/a.h", "link/new.h", *["loose"] * (edit == "give a link its target")]

    def look():
        states = InputStates(PathMap(str(root), {}), {}, FileDigests())
        return states, [(states.kind(f"{root}/{name}"), states.contents(f"{root}/{name}")) for name in names]

    states, before = look()
    (root / "real/unrelated.o").write_text("")
    if edit:
        _EDITS[edit](root)
    assert states.is_unchanged(100) == (look()[1] == before) == (edit is None)
    assert not states.is_unchanged(1)
