"""The readers that the cut is made of, and the worker's runner of graphs."""

import random
import threading

import pytest

from kernelkiln.cache.observer import Observer
from kernelkiln.compilers.gcc.mangling import Name, kernel_of_stub, read_name
from kernelkiln.compilers.nvcc.ptx import Module, UnknownPtx
from kernelkiln.compilers.nvcc.stub import UnknownStub, with_separate_registrations
from kernelkiln.executors.worker.graph import GraphRunner
from kernelkiln.model.directions import Go
from kernelkiln.model.task import EarlyOutput, Load, Portion, StepFailed, Task
from kernelkiln.sharing.cut.account import CannotCut
from kernelkiln.sharing.cut.kernels import named_by_headers
from kernelkiln.toolkits.kernel_code import ONLY_ORDER, KernelCode, how_it_differs


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("plain.cold", Name(("plain",))),
        ("_ZL3fooi", Name(("foo",))),
        ("_Z3foo3Bar", Name(("foo",))),
        ("_ZNK2ns3Own4nameB5cxx11Ev", Name(("ns", "Own", "name"))),
        ("_ZThn8_N3Own1fEv", Name(("Own", "f"))),
        ("_ZTVN2ns3OwnE", Name(("ns", "Own"))),
        ("_ZN12_INTERNAL_ab13_GLOBAL__N_abL1zE", Name(("", "z"))),
        ("_ZGVN1RILi5EE2idE", Name(("R",), is_templated=True)),
        ("_ZZ5countIiEivE1n", Name(("count",), is_templated=True, is_in_function=True)),
        ("_ZL2ng3Tag", Name(("ng",))),
        ("_ZLng3Tag", Name(("operator",))),
        ("_ZN3OwnclI6PluginEEiv", Name(("Own", "operator"), is_templated=True)),
        ("_ZNK3OwncvT_IiEEv", Name(("Own", "operator"), is_templated=True)),
        ("_ZN3OwnC2IiEET_", Name(("Own",), is_templated=True)),
        ("_ZNSt6vectorIiE5clearEv", Name(("std", "vector"), is_templated=True)),
        ("_Z25__device_stub__ZN1n2k2EPiPi", Name(("n", "k2"))),
        ("_ZZ25__device_stub__ZN1n2k2EPiPiE3__f", Name(("n", "k2"), is_in_function=True)),
    ],
)
def test_the_start_of_a_mangled_name(symbol, name):
    assert read_name(symbol) == name
    assert kernel_of_stub(symbol) == ("_ZN1n2k2EPi" if symbol.startswith("_Z25") else None)


USES = ["\tmov.u64 \t%rd1, @;", "\tld.global.u32 \t%r1, [@+4];", "\tcall.uni (r), \n\t@, \n\t(p);", "cvta.u64 t,@;"]
NOISE = ["\t// { a comment", "{\n.shared .b8 inner;\n}", '\t.pragma "}";', "\tret;"]


@pytest.mark.parametrize("seed", range(40))
def test_a_part_of_any_ptx_has_what_its_kernel_reaches(seed):
    chance, names = random.Random(seed), [f"_Z1f{n}" if n % 2 else f"$str${n}" for n in range(10)]
    refers = {name: chance.sample(names, chance.randint(0, 2)) for name in (*names, "kernel")}
    text = "//\n// a header\n//\n.version 9.0\n.target sm_80\n.address_size 64\n"
    for name, others in refers.items():
        body = "\n".join([*(chance.choice(USES).replace("@", other) for other in others), chance.choice(NOISE)])
        if name == "kernel":
            text += f"\t// .globl\tkernel\n.visible .entry kernel(\n\t.param .u64 p\n)\n{{\n{body}\n}}\n"
        elif name.startswith("$"):
            text += f".global .align 8 .u64 {name}[2] = {{{', '.join(f'generic({o})' for o in others) or 0}}};\n"
        else:
            text += f".func  (.param .b32 func_retval0) {name}(\n)\n{{\n{body}\n}}\n"
    reached = ["kernel"]
    for name in reached:
        reached += [other for other in refers[name] if other not in reached]
    module = Module(text + '\t.file\t1 "a.cu"\n')
    part = Module(module.part(module.reach(["kernel"])))
    assert (part.names, part.kernels) == (set(reached), ["kernel"])
    assert module.part(()).split() == ["//", "//", "a", "header", "//", *text.split()[5:11], ".file", "1", '"a.cu"']


def test_what_is_not_known_is_not_cut():
    with pytest.raises(UnknownPtx):
        Module(".version 9.0\n\t.section\t.debug_info\n\t{\n.b8 1\n\t}\n")
    with pytest.raises(UnknownStub, match="__cudaRegisterNew"):
        with_separate_registrations("static void __nv_cudaEntityRegisterCallback(void **T){__cudaRegisterNew(T);}")


def test_the_marks_show_which_kernels_the_headers_name():
    def module(order):
        names = (f"_Z15kernelkiln_markILi{name}EEvv" if name.isdigit() else name for name in order)
        return Module(".version 9.0\n" + "".join(f".visible .entry {name}()\n{{\n}}\n" for name in names))

    assert named_by_headers(module("a0b1c23d")) == {"a", "c"}
    with pytest.raises(CannotCut, match="order"):
        named_by_headers(module("a0b1c32d"))


@pytest.mark.parametrize(
    ("ours", "registers", "how"),
    [
        ("MOV R1, 0x1; FMUL R2, R1, 3; FADD R3, R2, R1; @P0 BRA 0x40", 8, ""),
        ("IMAD.MOV.U32 R4, RZ, RZ, 0x1; FADD R3, R2.reuse, R1; FMUL R2, R1, 3; NOP; @!P1 BRA 0x50", 8, ONLY_ORDER),
        ("MOV R1, 0x1; FFMA R3, R1, 3, R1; @P0 BRA 0x30", 8, "floating-point arithmetic: -1 FADD, +1 FFMA, -1 FMUL"),
        ("MOV R1, 0x1; FMUL R2, R1, 4; FADD R3, R2, R1; @P0 BRA 0x40", 8, "floating-point arithmetic: other operands"),
        ("MOV R1, 0x2; FMUL R2, R1, 3; FADD R3, R2, R1; @P0 BRA 0x40", 8, "other instructions than floating-point"),
        ("MOV R1, 0x1; FMUL R2, R1, 3; FADD R3, R2, R1; @P0 BRA 0x40", 16, "registers: 16, not 8"),
    ],
)
def test_a_change_of_a_kernel_is_told_from_a_change_of_order(ours, registers, how):
    plain = KernelCode(("MOV R1, 0x1", "FMUL R2, R1, 3", "FADD R3, R2, R1", "@P0 BRA 0x40"), {"registers": 8})
    found = how_it_differs(plain, KernelCode(tuple(ours.split("; ")), {"registers": registers}))
    assert found.startswith(f"differs in {how}") if how not in ("", ONLY_ORDER) else found == how


@pytest.mark.parametrize("seed", range(20))
def test_any_graph_runs_in_order_within_its_cores(seed):
    chance, ended, running, most, lock = random.Random(seed), [], set(), [0], threading.Lock()

    def task(number):
        inputs = [str(n) for n in range(number) if chance.random() < 0.2]

        def perform(_):
            with lock:
                running.add(number)
                most[0] = max(most[0], len(running))
                assert set(inputs) <= set(ended)
            threading.Event().wait(0.001)
            with lock:
                running.remove(number)
                ended.append(str(number))
            return f"{number} "

        return Task(
            inputs=[*inputs, "a source"], outputs=[str(number)], perform=perform, load=chance.choice(list(Load))
        )

    tasks, cores = chance.sample([task(number) for number in range(15)], 15), chance.randint(1, 4)
    GraphRunner({}, Observer("", ".", "."), cores).run(tasks)
    assert (len(ended), most[0] <= cores) == (15, True)

    ordered, told = [], []

    def tell(news):
        told.extend(news.ended)
        for number in news.ready:
            assert tasks[number].outputs[0] not in ended
            ordered.append(number)
            runner.hear(Go(number))

    ended.clear()
    runner = GraphRunner({}, Observer("", ".", "."), tell=tell)
    runner.run(tasks)
    heavy = [number for number, each in enumerate(tasks) if each.load is not Load.LIGHT]
    assert (len(ended), sorted(ordered), set(heavy) <= set(told)) == (15, heavy, True)


def test_a_tasks_subtasks_report_to_it_alone_and_one_that_is_cancelled_never_starts():
    def fail(_):
        raise StepFailed(1, "its own")

    def parent(context):
        works = (lambda _: "said", fail, lambda _: pytest.fail("it was cancelled"))
        tasks = (Task(perform=work, load=Load.SURVEY, portion=Portion(0, 0, 0)) for work in works)
        good, bad, cancelled = map(context.subtasks.start, tasks)
        assert cancelled.cancel()
        context.subtasks.wait()
        return f"{good.result(30)} {bad.exception(30).output}"

    runner = GraphRunner({}, Observer("", ".", "."), 1)
    runner.run([Task(perform=parent, load=Load.DEVICE_FRONT_END, is_divisible=True)])
    assert [done.messages for done in runner.done] == ["said its own", "", ""]


def test_an_early_output_is_read_while_its_task_runs_and_a_failure_ends_all(tmp_path):
    stub, was_read = tmp_path / "stub", threading.Event()

    def write_and_wait(_):
        stub.write_text("text\nend\n")
        assert was_read.wait(30)
        raise StepFailed(2, "late")

    early = EarlyOutput(str(stub), b"end")
    tasks = [
        Task(outputs=[str(stub), "ptx"], perform=write_and_wait, early_output=early),
        Task(inputs=[str(stub)], perform=lambda _: was_read.set() or ""),
        Task(inputs=["ptx"], perform=lambda _: pytest.fail("its input was never made")),
    ]
    with pytest.raises(StepFailed):
        GraphRunner({}, Observer("", ".", "."), 2).run(tasks)
