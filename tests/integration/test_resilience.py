"""`kernelkiln run` is never why a build stops or fails."""

import contextlib
import os
import signal

import psutil
import pytest

from support import signalling
from support.foreign import cuda_files, returned
from support.projects import wait_until
from support.runs import RUN, service_of

# Each compile notes its start, and waits for the file `go`. It is a real driver, with a step that waits.
WAITING_STEP = '#!/bin/sh\necho $$ >> started\nwhile [ ! -e go ]; do sleep 0.05; done\nexec "$@"\n'
COMPILE = "g++ -wrapper ./step -fsyntax-only -c"


@pytest.fixture
def tree(empty, needs):
    needs("make")
    empty.write({"step": WAITING_STEP, "started": "", "x.cpp": ""})
    (empty.root / "step").chmod(0o755)
    return empty


def started(tree):
    return list(map(int, (tree.root / "started").read_text().split()))


def finished(tree, process):
    (tree.root / "go").touch()
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
    return output


def test_make_j_over_more_files_than_there_are_descriptors(tree):
    tree.write({"Makefile": "all: $(addsuffix .o,$(shell seq 150));\n%.o:\n\t@g++ -fsyntax-only x.cpp && touch $@\n"})
    tree.run("sh", "-c", f"ulimit -n 100; {' '.join(RUN)} jobs=2 -- make -j")
    assert len(list(tree.root.glob("*.o"))) == len(tree.json("report")["jobs"]) == 150


@pytest.mark.parametrize("victim", ["step", "driver"])
def test_a_killed_compile_is_tried_again_in_its_own_process(tree, victim):
    process = tree.start(*RUN, "--", *COMPILE.split(), "x.cpp")
    wait_until(lambda: started(tree))
    step = psutil.Process(started(tree)[0])
    (step if victim == "step" else step.parent()).kill()
    wait_until(lambda: len(started(tree)) == 2)
    assert not step.is_running() or step.status() == "zombie"
    assert "error" not in finished(tree, process)


@pytest.mark.parametrize("step", ["cicc", "cc1plus"])
def test_an_nvcc_whose_step_is_killed_is_tried_again_in_its_own_process(tree, toolkit, step):
    process = tree.write({"k.cu": "#include <regex>"}).start(*RUN, "--", toolkit.nvcc, "--keep", "-c", "k.cu")

    def kill_it():
        with contextlib.suppress(psutil.Error):
            for each in psutil.Process(process.pid).children(recursive=True):
                if each.name() == step and "k." in " ".join(each.cmdline()):
                    return each.kill() or True

    wait_until(kill_it)
    assert ("retried 1 time" in finished(tree, process), (tree.root / "k.o").exists()) == (True, True)


def test_a_compile_that_is_always_killed_fails_with_advice(tree):
    tree.write({"step": "#!/bin/sh\nkill -KILL $$\n"})
    own_ledger = (
        "from kernelkiln.schedule import ledger; ledger.default_folder = lambda: __import__('pathlib').Path('l')"
    )
    code = f"{own_ledger}; import runpy; runpy.run_module('kernelkiln', run_name='__main__')"
    assert "does not fit into memory" in tree.python("-c", code, "run", "--", *COMPILE.split(), "x.cpp", fails=True)


def test_a_signal_to_a_compile_ends_it_for_good(tree):
    process = tree.start(*RUN, "--", "sh", "-c", f"{COMPILE} x.cpp & echo $! > pid; wait $!; echo status $?")
    wait_until(lambda: started(tree))
    os.kill(int((tree.root / "pid").read_text()), signal.SIGTERM)
    assert ("status 143" in finished(tree, process), len(started(tree))) == (True, 1)


def test_a_stopped_compile_gives_its_turn_up(tree):
    process = tree.start(*RUN, "jobs=1", "--", "sh", "-c", f"{COMPILE} x.cpp & {COMPILE} x.cpp; wait")
    wait_until(lambda: started(tree))
    os.kill(started(tree)[0], signal.SIGSTOP)
    wait_until(lambda: len(started(tree)) == 2)
    os.kill(started(tree)[0], signal.SIGCONT)
    finished(tree, process)


def test_compiles_in_the_background_outlive_the_command(tree, toolkit):
    background = "(%s; echo $? >> statuses) > /dev/null 2>&1 &"
    script = f"{background % f'{COMPILE} x.cpp'} while [ ! -s started ]; do sleep 0.05; done;"
    script += f"{background % f'{toolkit.nvcc} -c k.cu'} sleep 0.5"
    tree.write({"k.cu": "", "statuses": ""}).kiln("run", "jobs=1", "--", "sh", "-c", script)
    (tree.root / "go").touch()
    wait_until(lambda: (tree.root / "statuses").read_text().count("\n") == 2)
    assert ((tree.root / "statuses").read_text(), len(started(tree)), (tree.root / "k.o").exists()) == (
        "0\n0\n",
        1,
        True,
    )


def test_without_the_service_compiles_share_the_cores_and_a_killed_one_is_tried_alone(tree):
    script = f"for n in 1 2 3 4; do ({COMPILE} x.cpp; echo status $?) & done; wait"
    process = tree.start(*RUN, "jobs=1", "--", "sh", "-c", script)
    wait_until(lambda: started(tree))
    service_of(process.pid).kill()
    # One had its turn already, and another takes the core.
    wait_until(lambda: len(started(tree)) >= 2)
    with pytest.raises(AssertionError):
        wait_until(lambda: len(started(tree)) > 2, 0.5)
    for pid in started(tree):
        os.kill(pid, signal.SIGKILL)
    output = finished(tree, process)
    assert ("goes on without it" in output, output.count("status 0"), len(started(tree))) == (True, 4, 6)


def test_a_fault_in_a_worker_leaves_the_compile_to_nvcc(tree, toolkit, unchecked):
    unchecked(tree).write(cuda_files(1))
    with open(f"{tree.environ['PYTHONPATH']}/kernelkiln/sharing/graphs.py", "a") as graphs:
        graphs.write("\ngraph_of = None\n")
    output = tree.kiln("run", "--", toolkit.nvcc, "-Xcompiler=-fPIC", "-c", "src/k1.cu")
    assert "compiled directly, after kernelkiln's own compile had failed: TypeError" in output
    tree.run(toolkit.nvcc, "-shared", "k1.o", "-o", "k.so", LIBRARY_PATH=":".join(toolkit.library_dirs))
    assert returned(tree.root / "k.so", "k1") == [1]


def test_a_launchers_build_goes_on_when_its_service_dies(tree):
    launch = f"{' '.join(RUN[:-1])} launch {COMPILE} x.cpp"
    process = tree.write({"Makefile": f"all:\n\t{launch}\n\t{launch}\n\t{launch}\n"}).start("make")
    wait_until(lambda: started(tree))
    servers = [each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [])[-3:-2] == ["serve"]]
    next(each for each in servers if each.cmdline()[-1] == str(process.pid)).kill()
    assert finished(tree, process).count("the service has ended") == 1


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 8), marks=pytest.mark.slow)], ids=["quick", "slow"])
def test_random_signals_and_then_a_plain_build(empty, toolkit, needs, seeds):
    needs("ninja", "make")
    rounds = signalling.Rounds(empty, toolkit.bin)
    for seed in seeds:
        rounds.play(seed)
