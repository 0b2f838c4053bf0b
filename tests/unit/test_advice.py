"""Advice names what a user can change, and nothing that is in force."""

import pytest

from kernelkiln.compilers.nvcc import flags
from kernelkiln.compilers.nvcc.included import header_spans
from kernelkiln.compilers.nvcc.optimisation import reduced_optimisation
from kernelkiln.model.plan import CHANGES_MEANING, FOUND_EARLIER, PREVENTS_FUSING, Reason
from kernelkiln.model.timing import IncludeLine
from kernelkiln.report.families import families_of_signatures
from kernelkiln.state.journal import EntryPoint
from support.journals import changes, journal_of

GEMM = "cutlass::gemm::kernel::GemmUniversal<cute::tuple<int, int>, cutlass::Mma<cute::C<1> >, my::Epilogue<2>, void>"
ATTENTION = "flash::enable_sm90<flash::Forward<flash::Mainloop<2>, flash::Epilogue<2> > >"
MULTIPLY = "at::native::BinaryFunctor<float, float, float, at::native::MulFunctor<float> >"
IN_PYTORCH = "at::native::gpu_kernel_impl<my::Gelu<1> >(at::TensorIteratorBase&, my::Gelu<1> const&)::{lambda(int)#1}"
LAMBDA = "go(float*)::{lambda()#1}::operator()() const::{lambda(float&)#2}"


def for_each(functor):
    adapter = f"cub::CUB_300001_SM_900::op_wrapper_t<long, {functor}, thrust::THRUST_300001_NS::device_ptr<float> >"
    return f"cub::CUB_300001_SM_900::static_kernel<cub::policy_hub_t::policy_500_t, long, {adapter} >(long, {adapter})"


@pytest.mark.parametrize(
    ("signature", "family"),
    [
        (f"cutlass::device_kernel<{GEMM} >({GEMM}::Params)", "cutlass::gemm::kernel::GemmUniversal"),
        (f"cutlass::device_kernel<{ATTENTION} >({ATTENTION}::Params)", "flash::Forward"),
        ("any::name<Conv<Config<1> > >(Conv<Config<1> >::Params)", "Conv"),
        (
            f"at::native::vectorized<4, {MULTIPLY}, std::array<char*, 3ul> >(int, {MULTIPLY}, std::array<char*, 3ul>)",
            "at::native::MulFunctor",
        ),
        (f"at::native::elementwise_kernel<128, 2, {IN_PYTORCH}>(int, {IN_PYTORCH})", "my::Gelu"),
        (for_each("my::Touch<__half, 1>"), "my::Touch"),
        (for_each(LAMBDA), "a lambda in go"),
        ("thrust::agent<thrust::ScanAgent<int>, int*, long>(int*, long)", "thrust::ScanAgent"),
        ("flash::forward<Traits<128, (Mode)1>, true>(Params)", "flash::forward"),
        ("attend<Traits<128> >(Traits<128>::Params)", "attend"),
        ("scale<Fixed, 4>(Fixed*, Fixed)", "scale"),
        ("my::fill<c10::Half>(void*, c10::Half)", "my::fill"),
        ("(anonymous namespace)::gemm<cute::tuple<int>, 3>(cute::tuple<int>, float*)", "gemm"),
    ],
    ids=lambda text: text[:30],
)
def test_a_wrapper_kernel_is_named_by_what_it_runs(signature, family):
    assert families_of_signatures({"kernel": f"void {signature}"})["kernel"].name == family


def test_a_kernel_that_several_templates_share_is_a_wrapper():
    found = families_of_signatures({name: f"void entry<{name}<1> >(float*)" for name in ("Scan", "Sort")})
    assert list(found.values()) == [("Scan", "entry"), ("Sort", "entry")]


@pytest.mark.parametrize(
    ("words", "found"),
    [
        ("-Ofc=min", "-Ofc=min"),
        ("--Ofast-compile max", "-Ofc=max"),
        ("-Ofc=min -Ofc=0", ""),
        ("-G", "-G"),
        ("-Xptxas=-v,-O1", "-Xptxas -O1"),
        ("-Xcicc --Ofast-compile=mid", "-Xcicc --Ofast-compile=mid"),
        ("-O0 -Xcompiler -O0 -Xptxas -O3", ""),
    ],
)
def test_less_optimisation_is_known_in_any_spelling(words, found):
    assert reduced_optimisation(flags.parse(words.split())) == found


def remedies(journal, gpus=(), **variables):
    journal.variables = {name: (text, "the command line") for name, text in variables.items()}
    return " ".join(change.remedy for change in changes(journal, gpus))


@pytest.mark.parametrize("entry_point", EntryPoint)
@pytest.mark.parametrize("step", ["optimiser", "ptxas"])
def test_less_optimisation_is_advised_as_a_profile_until_the_files_have_it(entry_point, step):
    journal = journal_of(*[{step: 20}] * 4, entry_point=entry_point)
    assert "profile=dev" in (said := remedies(journal)) and "Ofc" not in said
    assert ("kernelkiln run" in said) == (entry_point is EntryPoint.INSIDE)
    for job in journal.jobs[1:]:
        job.reduced_optimisation = "-Ofc=min"
    assert "profile" not in remedies(journal)


@pytest.mark.parametrize(
    ("file", "options", "variable", "value"),
    [
        ({"templates": 20}, {}, "time_trace", "1"),
        ({"optimiser": 20}, {}, "lazy", "all"),
        ({"optimiser": 20}, {}, "profile", "dev"),
        ({"ptxas": 10}, {"archs": ("sm_80", "sm_90")}, "arch", "native"),
        ({"ptxas": 10}, {"archs": ("sm_80", "sm_90")}, "arch", "sm_80"),
        ({"ptxas": 0.02, "optimiser": 0}, {}, "executor", "slurm"),
    ],
)
def test_a_variable_that_is_set_is_not_advised(file, options, variable, value):
    journal = journal_of(*[file] * 4, **options)
    assert f"{variable}=" in remedies(journal, [80])
    assert f"{variable}=" not in remedies(journal, [80], **{variable: value})


def test_two_findings_do_not_advise_one_variable():
    files = [{"headers": 20, "optimiser": 60, "kernels": 8}, *[{"headers": 20}] * 7]
    journal = journal_of(*files, cores=3, entry_point=EntryPoint.SCONS, not_fused=Reason("fuse=off"))
    journal.cuda = "12.8.1"
    assert remedies(journal, fuse="off").count("fuse=auto") == 1


@pytest.mark.parametrize(
    ("cause", "is_advised"),
    [(CHANGES_MEANING, True), (FOUND_EARLIER, True), (f"-G {PREVENTS_FUSING}", True), ("it is a whole program", False)],
)
def test_only_a_cause_against_fusing_that_can_be_removed_is_advised(cause, is_advised):
    journal = journal_of(*[{"headers": 20}] * 8, not_fused=Reason(cause))
    assert ("Remove that cause" in remedies(journal)) == is_advised


def test_the_places_that_serve_most_files_are_named():
    journal = journal_of(*[{"headers": 20}] * 7)
    for number, job in enumerate(journal.jobs):
        own = IncludeLine("big.h", f"f{number}.cu", 1, 0)
        job.actions[0] = job.actions[0]._replace(includes=(own if number < 4 else IncludeLine("big.h", "all.h", 7),))
    assert "all.h:7 (for 3 files), f0.cu:1, f1.cu:1 and 2 more" in remedies(journal)


@pytest.mark.parametrize(
    ("path", "flag", "blamed"),
    [
        ("/usr/src/app/include/app/more.h", "", ("app/all.h", "")),
        ("/usr/src/app/cutlass/include/cute/tensor.hpp", "", ("cute/tensor.hpp", "/usr/src/app/include/app/all.h")),
        ("/usr/src/app/vendor/json.h", "", ("/usr/src/app/vendor/json.h", "/usr/src/app/include/app/all.h")),
        ("/usr/include/zlib.h", " 3", ("zlib.h", "/usr/src/app/include/app/all.h")),
    ],
)
def test_the_projects_include_folder_is_no_library(path, flag, blamed):
    text = f'# 1 "/usr/src/app/src/a.cu"\n# 1 "/usr/src/app/include/app/all.h" 1\n# 1 "{path}" 1{flag}\nCODE\n'
    assert header_spans(text)[-1][1] == blamed
