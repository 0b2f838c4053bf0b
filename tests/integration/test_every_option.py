"""Each option of the installed nvcc, and random commands and graphs, against the real tools."""

import os
import re
import shlex
import subprocess
import sys
from collections import Counter

import pytest

from kernelkiln.compilers.nvcc import flags
from kernelkiln.toolkits.binary import without_file_ids
from support import fuzz_flags, fuzz_ninja
from support.objects import symbols
from support.runs import both_ways

FILES = {
    "k.cu": '#include "k.h"\n__global__ void k(float* x) { int unused; *x = sqrtf(*x) / SCALE; }\nint main() {}\n',
    "k.h": "#define SCALE 3\n",
    "more.h": "int more;\n",
    "options": "-DFROM_A_FILE -lineinfo\n",
}
# Any other option gets the first of its choices, or 1.
VALUES = {
    **dict.fromkeys(["-o", "-MF", "-MT", "-time", "-fdevice-time-trace"], "named"),
    **dict.fromkeys(["-I", "-isystem", "-L", "-odir", "-keep-dir"], "."),
    **dict.fromkeys(["-diag-error", "-diag-suppress", "-diag-warn"], "177"),
    **dict.fromkeys(["-sanitize", "-fdevice-sanitize"], "memcheck"),
    "-include": "more.h",
    "-optf": "options",
    "-l": "m",
    "-D": "NAME=1",
    "-U": "NAME",
    "-ccbin": "g++",
    "-arch": "sm_80",
    "-code": "sm_80",
    "-gencode": "arch=compute_90,code=sm_90",
    "-e": "_Z1kPf",
    "-x": "cu",
    "-Xcompiler": "-Wall",
    "-Xptxas": "-v",
    "-std": "c++20",
    "-Werror": "all-warnings",
    "-opt-info": "inline",
    "-Ofc": "max",
    "-dopt": "on",
    "-ftemplate-depth": "500",
    "-maxrregcount": "32",
    "-compress-mode": "size",
}
NEEDS = {"-MF": ["-MD"], "-MT": ["-MD"], "-MP": ["-MMD"], "-code": ["-arch=compute_80"], "-keep-dir": ["-keep"]}
# Process ids, times, the names that are made from them, and the id of a module, which differs by folder too.
VARYING = re.compile(
    rb"(?:__fatbinwrap|__cudaRegisterLinkedBinary)_\w+|"
    rb"tmpxft_\w{8}_\w{8}(?:-\d+)?(?:_[0-9a-f]{4,8}_)?|\d+\.\d+ ms|/tmp/cc\w{6}"
)


def listed_options(nvcc):
    text = subprocess.check_output([nvcc, "--help"], text=True)
    options = flags.options_in_help(text)
    assert len(options) == len(re.findall(r"^--", text, re.MULTILINE)) > 100
    # The help gives one option no short name, and leaves the value of another out.
    return [
        (long, placeholder or "<file>" * (short == "-MF"), short or long[1:]) for long, placeholder, short in options
    ]


def assert_table_has(options):
    for long, placeholder, short in options:
        for name in (long, short):
            assert flags.parse([name, "1"])[0][:2] == (short, "1" if placeholder else None), name


def test_the_table_has_every_option_of_this_nvcc(toolkit):
    assert_table_has(listed_options(toolkit.nvcc))


@pytest.mark.slow
def test_the_table_has_every_option_of_the_newest_nvcc(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", tmp_path, "nvidia-cuda-nvcc"], check=True
    )
    assert_table_has(listed_options(next(tmp_path.glob("nvidia/*/bin/nvcc"))))


def words_for(long, placeholder, short):
    choice = re.match(r"\{([^|}]+)", placeholder)
    value = [VALUES.get(short, choice[1] if choice else "1")] if placeholder else []
    is_phase = short in (*flags.OTHER_PRODUCT_FLAGS, "-c", "-dc", "-dw") and short not in ("-odir", "-dryrun")
    return [long, *value, *NEEDS.get(short, []), *([] if is_phase else ["-c"]), "k.cu"]


def meaning_of(path, cuobjdump):
    """An object's bytes name its compile's temporary files, so its symbols, sections and code are compared."""
    data = path.read_bytes()
    if data.startswith((b"\x7fELF", b"!<arch>")) and path.suffix != ".cubin":
        sections = re.findall(r"\] (\.[\w.-]+)", subprocess.check_output(["readelf", "-SW", path], text=True))
        names = {VARYING.sub(b"", name.encode()) for name in symbols(path, "TDBRWVU")}
        return set(map(without_file_ids, sections)), names, cuobjdump.images(path), cuobjdump.sass(path)
    if path.name.startswith("named") and b" ms" in data:
        return len(data.splitlines())
    if path.suffix == ".json":
        return data[:1]
    return VARYING.sub(b"", data)


def contents(folder, cuobjdump):
    return {path.name: (path.stat().st_mode, meaning_of(path, cuobjdump)) for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("quarter", range(4 if os.environ.get("TEST_EVERY_OPTION") else 1))
def test_every_option_gives_the_same_status_streams_and_files(empty, toolkit, cuobjdump, quarter):
    commands = {short: words_for(long, value, short) for long, value, short in listed_options(toolkit.nvcc)[quarter::4]}
    empty.environ["LIBRARY_PATH"] = ":".join(toolkit.library_dirs)
    empty.write({f"with{short}/{name}": text for short in commands for name, text in FILES.items()})
    script = "".join(
        f"(cd with{short}; {shlex.join([toolkit.nvcc, *words])} > stdout 2> stderr; echo $? > status)\n"
        for short, words in commands.items()
    )
    plain, ours = both_ways(empty, script, "cache=off")
    different = {}
    for short in commands:
        theirs, mine = (contents(each.folder / f"with{short}", cuobjdump) for each in (plain, ours))
        if names := [name for name in {*theirs, *mine} if theirs.get(name) != mine.get(name)]:
            different[short] = names
    assert different == {}
    assert int(re.search(r"compiled (\d+) files", ours.said)[1]) > 15, "too few were compiled by workers"


def test_random_commands_are_read_as_nvcc_reads_them(toolkit, tmp_path):
    outcomes = Counter(fuzz_flags.check(f"{toolkit.bin}/nvcc", seed, tmp_path) for seed in range(300))
    assert min(outcomes["served"], outcomes["refused"] * 10) > 40


def test_random_graphs_are_read_as_ninja_reads_them(needs, empty, tmp_path, monkeypatch):
    needs("ninja")
    monkeypatch.setenv("PATH", empty.environ["PATH"])
    assert Counter(fuzz_ninja.check(seed, tmp_path) for seed in range(400))["read"] > 200
