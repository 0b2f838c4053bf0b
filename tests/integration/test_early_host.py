"""The host compile beside the kernels' optimiser and assembler, with the real programs."""

import os
import subprocess
import time

import pytest

from kernelkiln.executors.preloading import prompt_stub_variables
from kernelkiln.model.assignment import Assignment, Source
from kernelkiln.sharing import early_host
from kernelkiln.sharing.compile import Compile
from kernelkiln.sharing.passes import ask_for_listing, use_module_id
from kernelkiln.sharing.programs import Cores, Programs, StepFailed
from support.projects import wait_until

CODE = """
#include <string>
__constant__ int table[4] = {1, 2, 3, 4};
template <int N> __global__ void fill(int* out) { *out = table[N]; }
static std::string name = "at start";
int launch(int* out, int unused) { fill<1><<<1, 1>>>(out); fill<2><<<1, 1>>>(out); return name.size(); }
"""


class SlowPtxas(Programs):
    """ptxas waits until the host compiler has run, or until it is clear that it will not."""

    def __init__(self, patience, meanwhile):
        super().__init__(dict(os.environ))
        self.patience, self.meanwhile, self.host_steps = patience, meanwhile, []

    def output_of(self, command, given=b""):
        deadline = time.monotonic() + self.patience
        if command[0] == "ptxas":
            while not self.host_steps and time.monotonic() < deadline:
                time.sleep(0.05)
            self.meanwhile()
        try:
            return super().output_of(command, given)
        finally:
            if any(word.endswith((".cudafe1.cpp", ".s")) for word in command) and "-x" in command:
                self.host_steps.append("early" if "-S" in command else command[command.index("-x") + 1])


@pytest.fixture
def build(tmp_path, toolkit, monkeypatch):
    monkeypatch.setattr(early_host, "PATIENCE_SECONDS", 0.3)

    def build(flags, cores, patience=0, code=CODE, meanwhile=bool):
        source, scratch = tmp_path / "k.cu", tmp_path / "scratch"
        source.write_text(code)
        scratch.mkdir(exist_ok=True)
        for old in scratch.iterdir():
            old.unlink()
        command = [f"{toolkit.bin}/nvcc", "-arch=sm_80", *flags]
        files = (str(tmp_path), str(scratch), str(scratch / "k.o"), [Source("k.cu", str(source))])
        programs = SlowPtxas(patience, meanwhile)
        Compile(Assignment(command, *files, module_id="_one"), programs, Cores(cores), bool).run()
        return programs.host_steps, (scratch / "k.o").read_bytes(), "".join(programs.outputs)

    return build


@pytest.mark.parametrize(
    "flags",
    [
        ["-O3", "-Xcompiler=-fPIC,-Wall,-Wextra,-fno-rtti,-fvisibility=hidden"],
        ["-rdc=true"],
        ["-gencode=arch=compute_90,code=sm_90"],
    ],
)
def test_the_object_and_the_messages_are_those_of_nvccs_order(build, flags):
    steps, *in_order = build(flags, cores=1)
    assert steps == ["c++"]
    assert build(flags, cores=3, patience=60) == (["early", "assembler"], *in_order)
    assert ("unused parameter" in in_order[1]) == ("-O3" in flags)


@pytest.mark.parametrize("flag", ["-g", "-Xcompiler=-flto", "-Xcompiler=--coverage"])
def test_flags_that_could_tell_the_difference_keep_nvccs_order(build, flag):
    assert build([flag], cores=2, patience=1)[0] == ["c++"]


def test_a_stub_that_was_not_whole_yet_is_compiled_again(build, tmp_path):
    def write_on():
        with (tmp_path / "scratch/k.cudafe1.stub.c").open("a") as stub:
            stub.write("int written_late;\n")

    steps, made, _ = build([], cores=2, patience=60, meanwhile=write_on)
    assert steps == ["early", "c++"]
    assert b"written_late" in made


def test_the_host_compilers_error_is_reported(build):
    with pytest.raises(StepFailed) as failure:
        build(["-Xcompiler=-Wall,-Wextra,-Werror"], cores=2, patience=60)
    assert "unused parameter" in failure.value.output


def test_the_stub_is_whole_before_cicc_ends(tmp_path, toolkit):
    (tmp_path / "k.cu").write_text(CODE)
    command = [f"{toolkit.bin}/nvcc", "-arch=sm_80", "-c", str(tmp_path / "k.cu")]
    listing = ask_for_listing(command, str(tmp_path), Programs(dict(os.environ)))
    use_module_id(listing.steps, "_one")
    environ, cicc = os.environ | listing.environ, listing.steps.devices[0][0]
    subprocess.run(listing.preprocessors[-1].command, env=environ, check=True)
    # cicc cannot end while nobody reads its PTX.
    os.mkfifo(cicc.output)
    environ |= prompt_stub_variables("g++", str(tmp_path / "prompt.so"), tmp_path, environ)
    process, stub = subprocess.Popen(cicc.command, env=environ), tmp_path / "k.cudafe1.stub.c"
    try:
        wait_until(lambda: stub.exists() and stub.read_text().rstrip().endswith("diagnostic pop"))
        assert process.poll() is None
    finally:
        process.kill()
        process.wait()
