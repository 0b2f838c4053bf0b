import json
import random
import shlex

import pytest

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.endings import classify
from kernelkiln.compilers.gcc.depfile import parse_depfile
from kernelkiln.compilers.nvcc.listing import UnknownListing, split_words
from kernelkiln.compilers.nvcc.ptxas import Resources, parse_resources
from kernelkiln.frontends.usage import parse_usage, read_usage
from kernelkiln.model.outcome import Ending
from kernelkiln.sharing.fusing.prologue import split_source
from kernelkiln.toolkits.binary import parse_sass


@pytest.mark.parametrize(
    ("status", "log", "ending"),
    [
        (-9, "", Ending.KILLED),
        (137, "", Ending.KILLED),
        (1, "nvcc error   : 'cicc' died due to signal 9 (Kill signal)", Ending.KILLED),
        (1, "g++: fatal error: Killed signal terminated program cc1plus", Ending.KILLED),
        (-6, "terminate called after throwing an instance of 'std::bad_alloc'", Ending.EXHAUSTED),
        (1, "virtual memory exhausted: Cannot allocate memory", Ending.EXHAUSTED),
        (1, "LLVM ERROR: out of memory", Ending.EXHAUSTED),
        (1, "nvcc error   : 'cicc' died due to signal 11 (Invalid memory reference)", Ending.CRASHED),
        (1, "a.cu:1:1: internal compiler error: in tsubst", Ending.CRASHED),
        (1, 'a.cu(3): error: static assertion failed with "out of memory"', Ending.ERROR),
        (1, 'a.cu(3): error: expected a ";"\n    puts("out of memory")', Ending.ERROR),
        (1, "a.ii: fatal error: error writing: No space left on device", Ending.DISK_FULL),
    ],
)
def test_how_a_compile_ended(status, log, ending):
    assert classify(status, log) is ending


def test_depfiles_keep_odd_paths():
    chance = random.Random(4)
    for _ in range(300):
        paths = [
            "p" + "".join(chance.choices("ab /.#$é", k=chance.randint(0, 12))) for _ in range(chance.randint(1, 6))
        ]
        escaped = [path.replace(" ", "\\ ").replace("#", "\\#").replace("$", "$$") for path in paths]
        assert parse_depfile("unit.o" + chance.choice([": ", " : "]) + " \\\n  ".join(escaped) + "\n") == paths


def test_a_listed_command_is_split_as_the_shell_would_or_not_at_all():
    chance, understood = random.Random(5), 0
    for _ in range(3000):
        line = "".join(
            chance.choices(["a", "-D", "=", " ", '"', '"b c"', '\\"', "\\\\", ";", "'"], k=chance.randint(1, 7))
        )
        try:
            words = split_words(line, {})
        except UnknownListing:
            continue
        understood += 1
        assert words == shlex.split(line)
    assert understood > 300


def line(instance, library="lib"):
    return json.dumps({"format": 1, "library": library, "instance": instance}) + "\n"


def test_a_log_cut_anywhere_keeps_its_whole_records():
    for cut in range(len(line("cut")) - 1):
        stump = line("cut")[:cut]
        assert parse_usage(line("a") + stump + line("b") + line("c", "other") + stump, "lib", "log") == {"a", "b"}


def test_a_folder_of_logs_merges(tmp_path):
    (tmp_path / "1").write_text(line("a"))
    (tmp_path / "2").write_bytes(b"\xef\xbb\xbf" + line("b").replace("\n", "\r\n").encode())
    assert read_usage(tmp_path, "lib") == {"a", "b"}


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("hello\nworld\n", "not a usage log"),
        (line("a").replace("1", "2"), "upgrade"),
        (line("a").replace("1", '"1"'), "no whole number"),
    ],
)
def test_other_files_are_no_usage_log(text, says):
    with pytest.raises(KilnError, match=says):
        parse_usage(text, "lib", "log")


def test_a_prologue_ends_at_its_last_include():
    split = split_source(
        '// (c)\n#define A 1\n#ifndef B /* why */\n#include "s.h"\n#endif\n#define C\nint x;\n', "d/f.cu"
    )
    assert split.prologue == '#define A 1\n#ifndef B\n#include "s.h"\n#endif\n'
    assert split.body == '#line 6 "d/f.cu"\n#define C\nint x;\n'


@pytest.mark.parametrize(
    "text", ["int x;\n", '#include "a.h"\nint x;\n#include "b.h"\n', '#include "a.h"\n#pragma pack(1)\n']
)
def test_files_that_cannot_be_contained_are_not_fused(text):
    assert split_source(text, "f.cu") is None


def test_resources_of_each_kernel():
    log = (
        "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due to "
        "insufficient register resources for the function '_Z1bv'\n"
        "ptxas info    : Compiling entry function '_Z1av' for 'sm_90a'\n"
        "    8 bytes stack frame, 12 bytes spill stores, 16 bytes spill loads\nptxas info    : Used 32 registers\n"
        "ptxas info    : Compiling entry function '_Z1bv' for 'sm_90a'\nptxas info    : Used 255 registers\n"
    )
    assert parse_resources(log) == {"_Z1av": Resources(32, 12, False), "_Z1bv": Resources(255, 0, True)}


def test_sass_is_compared_without_the_slots_of_globals():
    def listing(slot, value):
        lines = [f"MOV R0, {slot}", f"MOV R1, {value}", "LDC.64 R2, c[0x4][R0]"]
        return "code for sm_90\n Function : k\n" + "".join(f"  /*0000*/ {line} ;\n" for line in lines)

    assert (
        parse_sass(listing("0x80", "0x1")) == parse_sass(listing("0x90", "0x1")) != parse_sass(listing("0x80", "0x2"))
    )
