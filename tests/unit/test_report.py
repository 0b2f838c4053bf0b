"""What the report makes of journals whose times are made up."""

import json
import random
import re

import pytest

from kernelkiln.base.quantities import GIB
from kernelkiln.compilers.contents import read_contents
from kernelkiln.compilers.nvcc import fatbin
from kernelkiln.compilers.nvcc.included import header_spans
from kernelkiln.compilers.nvcc.time_trace import SUFFIX, read_traces
from kernelkiln.engine.reasons import difference
from kernelkiln.model.contents import Kernel
from kernelkiln.model.plan import Reason
from kernelkiln.model.task import Load
from kernelkiln.model.timing import OVERTAKEN, Timed
from kernelkiln.model.version import Version
from kernelkiln.report import diagnoses
from kernelkiln.report.analysis import analyse
from kernelkiln.report.kernels import past_the_limit
from kernelkiln.report.measures import Measures
from kernelkiln.report.what_if import chain_seconds
from kernelkiln.sharing.reading import seconds_by_header
from kernelkiln.state.journal import EntryPoint, Moment
from support.journals import changes, journal_of


@pytest.mark.parametrize(("cause", "seconds"), [("headers", 40), ("templates", 40), ("optimiser", 20), ("ptxas", 8)])
def test_the_largest_cause_comes_first(cause, seconds):
    first = changes(journal_of(*[{cause: 20}] * 4))[0]
    assert first.cause == cause and first.saved_seconds == pytest.approx(seconds, abs=1)


def test_a_run_that_its_kernels_bound_is_advised_to_defer_them():
    def deferring(*files, **options):
        return [change for change in changes(journal_of(*files, **options)) if "lazy=1" in change.remedy]

    (change,) = deferring(*[{"optimiser": 20, "ptxas": 10, "headers": 4}] * 4)
    assert change.saved_seconds == pytest.approx(60, abs=1)
    assert not deferring(*[{"optimiser": 8, "headers": 20}] * 4) and not deferring(*[{"optimiser": 3}] * 4)
    assert not deferring(*[{"optimiser": 20}] * 4, entry_point=EntryPoint.SCONS)


def test_a_long_file_is_to_be_divided_by_hand_only_if_we_cannot():
    journal = journal_of({"optimiser": 100, "kernels": 8}, {}, {}, cores=4)
    assert "long file" not in [change.cause for change in changes(journal)]
    journal.variables = {"fuse": ("off", "the command line")}
    assert changes(journal)[0].remedy == "Compile its 8 kernels in parallel with fuse=auto."
    journal.jobs[0].why_whole = "there are no pieces under -G"
    (first, *_) = changes(journal)
    assert first.cause == "long file" and first.saved_seconds == pytest.approx(75, abs=2)
    assert "f0.cu" in first.finding and "8 kernels among 4 files" in first.remedy and "-G" in first.remedy


def test_pieces_count_as_side_by_side():
    def step(load, seconds, piece=0):
        return Timed(load, 0, 0, seconds, "sm_90", (), piece), seconds

    pieces = [step(load.value, 10 * n, n) for n in (1, 2) for load in (Load.DEVICE_FRONT_END, Load.OPTIMISER)]
    assert (
        chain_seconds([step(OVERTAKEN, 30), step(Load.SURVEY.value, 3), *pieces, step(Load.ASSEMBLER.value, 5)]) == 48
    )


def test_headers_are_not_blamed_where_only_nvccs_own_was_read():
    assert [change.cause for change in changes(journal_of(*[{"ptxas": 0.02, "optimiser": 0}] * 4))] == ["cores"]


def test_writing_a_trace_is_not_taken_for_the_optimiser():
    journal = journal_of({"optimiser": 20})
    journal.jobs[0].trace = {"optimiser": {"all": 5}}
    steps = Measures(journal).by_step
    assert (steps["cicc's optimiser"], steps["writing the time trace"]) == (5, 15)


@pytest.mark.parametrize(
    ("entry_point", "switch"),
    [(EntryPoint.RUN, " arch=native"), (EntryPoint.INSIDE, " KERNELKILN_ARCH=native")],
    ids=["run", "inside"],
)
def test_other_gpus_time_is_named_in_the_entry_points_words(entry_point, switch):
    first = changes(
        journal_of(*[{"ptxas": 10}] * 4, entry_point=entry_point, archs=("sm_80", "sm_90", "sm_100")), gpus=[86]
    )[0]
    assert switch in first.remedy and first.saved_seconds == pytest.approx(41, abs=1)


def test_files_that_were_not_fused_could_share_their_headers():
    found = changes(journal_of(*[{"headers": 20}] * 8, not_fused=Reason("fuse=off")))
    assert [round(change.saved_seconds) for change in found if "fuse=auto" in change.remedy] == [61]


@pytest.mark.parametrize(("used_gib", "limit"), [(90, "memory"), (45, "predictions")])
def test_memory_is_blamed_only_when_it_was_full(used_gib, limit):
    journal = journal_of(*[{"ptxas": 10}] * 6)
    journal.cores, journal.moments = 8, [Moment(time, used_gib * GIB, 100 * GIB, 2, True) for time in range(30)]
    assert analyse(Measures(journal)).limit == limit
    assert any(change.cause == "memory" for change in changes(journal)) == (limit == "memory")


def test_a_refusal_to_fuse_is_no_retry():
    journal = journal_of({}, {}, {})
    for job, ending in zip(journal.jobs, ("not fused", "killed"), strict=False):
        job.ending, job.next_step = ending, "splitting it"
    assert analyse(Measures(journal)).retries == 1


def test_the_critical_path_covers_the_build_and_the_sums_agree():
    chance = random.Random(2)
    for _ in range(50):
        files = [{"ptxas": chance.uniform(1, 30), "headers": chance.uniform(0, 9)} for _ in range(chance.randint(1, 9))]
        measures = Measures(journal_of(*files, cores=chance.randint(1, 4)))
        assert sum(part.ended - part.began for part in measures.critical_path) == pytest.approx(
            measures.seconds, abs=0.2
        )
        by_file = [seconds for steps in measures.by_node.values() for seconds in steps.values()]
        for parts in (measures.by_step.values(), measures.by_arch.values(), by_file):
            assert sum(parts) == pytest.approx(measures.work_seconds, abs=0.1)


def test_a_header_has_the_time_of_what_it_includes():
    text = (
        '# 0 "a.cu"\n# 1 "/cuda/include/cuda_runtime.h" 1\nRUNTIME\n# 1 "a.cu" 2\n# 1 "own.h" 1\nOWN\n'
        '# 1 "/x/include/lib/all.h" 1\n# 1 "/usr/include/c++/12/map" 1 3\nMAP\n# 2 "/x/include/lib/all.h" 2\n'
        '# 2 "own.h" 2\n# 2 "a.cu" 2\nCODE\n'
    )
    words = {"RUNTIME": ("cuda_runtime.h", ""), "OWN": ("own.h", ""), "MAP": ("lib/all.h", "own.h"), "CODE": None}
    spans = header_spans(text)
    for word, header in words.items():
        samples = [(0, text.index(word)), (2, text.index(word) + 2), (3, text.index(word) + 2)]
        assert seconds_by_header(samples, spans) == ({header: 3} if header else {})


def test_a_trace_counts_nothing_twice(tmp_path):
    header, template = "Processing Header File", "Instantiating Template Class"
    events = [
        *((header, "/x/include/lib.h", 0, 3), (template, "OfTheLibrary [OfTheLibrary<1>]", 1, 2)),
        *((header, "own.h", 3, 9), (template, "Outer [Outer<1>]", 4, 8)),
        *((template, "Deep [Deep<2>]", 5, 8), (template, "Deep [Deep<1>]", 6, 7)),
    ]
    listed = [
        {"name": n, "ph": "X", "ts": a * 10**6, "dur": (b - a) * 10**6, "args": {"detail": d}} for n, d, a, b in events
    ]
    (tmp_path / f"a{SUFFIX}").write_text(json.dumps({"traceEvents": [*listed, {}]}))
    (tmp_path / f"damaged{SUFFIX}").write_text('{"traceEvents": [{')
    assert read_traces(str(tmp_path)) == {
        "header": {"lib.h": 3, "own.h": 2},
        "template": {"Outer": 4, "Deep": 3},
        "template itself": {"Deep": 3, "Outer": 1},
    }


def test_a_damaged_object_reads_as_holding_less(tmp_path):
    chance = random.Random(3)
    for _ in range(300):
        noise = bytes(chance.choice([0, 0, 0, 1, 2, 64, chance.randrange(256)]) for _ in range(chance.randrange(300)))
        (tmp_path / "a.o").write_bytes(chance.choice([b"", b"\x7fELF\2\1", fatbin.MAGIC]) + noise)
        assert read_contents(tmp_path / "a.o").kernels == []


def test_untold_spills_are_held_to_the_limit_by_their_stack(monkeypatch):
    monkeypatch.setattr("kernelkiln.report.kernels.demangled", lambda names: {name: name for name in names})
    kernels = [("a.cu", Kernel("array", "sm_80", 8, 0, 400, 1)), ("a.cu", Kernel("old", "sm_80", 8, None, 16, 1))]
    assert "old [sm_80] in a.cu has 16 bytes of stack" in past_the_limit(kernels, 8)
    assert past_the_limit(kernels, 16) == past_the_limit(kernels, None) == ""


@pytest.mark.parametrize(
    ("after", "said"),
    [
        ("-a -c", "-b became -c"),
        ("-a", "-b is no longer given"),
        ("-a -b -b", "-b is new"),
        ("-b -a", "-b has moved forward"),
        ("-a -b", ""),
    ],
)
def test_differences_of_flags(after, said):
    assert difference(["-a", "-b"], after.split()) == said


@pytest.mark.parametrize(
    ("log", "fix"),
    [
        ("a.cu:1:10: fatal error: cusparse.h: No such file or directory", "cuda=13.0"),
        ("a.cu:1:10: fatal error: cutlass/cutlass.h: No such file or directory", "git submodule"),
        ("a.cu:1:10: fatal error: Python.h: No such file or directory", "python3-dev"),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_70'", "arch=native"),
        (
            "error: #error -- unsupported GNU version! gcc versions later than 15 are not supported!",
            "NVCC_CCBIN=g++-15",
        ),
        ("Feature '.bf16' requires .target sm_80 or higher", "arch=sm_80"),
        ("Instruction 'tcgen05.fence' not supported on .target 'sm_100'", "code=sm_100f"),
        ("Entry function 'k' uses too much shared data (0x10000 bytes, 0xc000 max)", "dynamic shared memory"),
        ("Unresolved extern function '_Z1fv'", "-rdc=true"),
    ],
)
def test_advice_for_another_tools_build_names_no_manifest(log, fix, supported):
    said = " ".join(diagnoses.advise(log, diagnoses.Situation(Version("13.0"), supported, manifest="")))
    assert fix in said and not re.search(r"toml|MANIFEST|cxx=|\[\[|`link`", said)
