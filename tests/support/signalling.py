"""Random signals to the processes of a run. After each round, a plain build must give the right library.

`PYTHONPATH=tests python -m support.signalling TOOLKIT_BIN FIRST_SEED SEEDS` plays more rounds than the tests do.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from support.foreign import HEADER, returned, source
from support.projects import Project, clean_environment, wait_until
from support.runs import RUN

NAMES = ("k1", "k2", "k3", "host")
SIGNALS = ("KILL", "KILL", "TERM", "INT", "HUP", "USR1", "STOP")
KINDS = ("service", "worker", "tool", "compiler", "step", "front", "group")
STALL_SECONDS = 90
MARK = "TEST_SIGNALLING_ROOT"
NINJA = """
rule cu
  command = %(cu)s -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
rule cxx
  command = %(cxx)s -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
rule link
  command = %(link)s $in -o $out.new && mv $out.new $out
build ninja/k1.o: cu src/k1.cu
build ninja/k2.o: cu src/k2.cu
build ninja/k3.o: cu src/k3.cu
build ninja/host.o: cxx src/host.cpp
build ninja/all.so: link ninja/k1.o ninja/k2.o ninja/k3.o ninja/host.o
"""
# Make trusts whatever a killed program has left, so what the plain tools write gets its name only when it is whole.
MAKEFILE = """
make/all.so: make/k1.o make/k2.o make/k3.o make/host.o
\t%(link)s $^ -o $@.new && mv $@.new $@
make/%%.o: src/%%.cu src/base.h
\t%(cu)s -c $< -o $@
make/host.o: src/host.cpp src/base.h
\t%(cxx)s -c $< -o $@.new && mv $@.new $@
"""


class Rounds:
    """One tree, whose header changes in each round. `sent` counts the signals by the kind of their target."""

    def __init__(self, project, toolkit_bin):
        self.project, self.sent, self.outcomes = project, Counter(), Counter()
        commands = {"cu": f"{toolkit_bin}/nvcc -arch=sm_80 -Xcompiler=-fPIC", "cxx": "g++ -fPIC"}
        commands["link"] = (
            f"g++ -shared -Wl,--whole-archive {toolkit_bin}/../lib64/libcudart_static.a -Wl,--no-whole-archive"
        )
        files = {f"src/k{n}.cu": source(f"k{n}", n) for n in (1, 2, 3)}
        files["src/host.cpp"] = '#include <string>\n#include "base.h"\nextern "C" int host() { return BASE + 4; }\n'
        project.write(files | {"src/fill.cuh": '#include "base.h"\n' + HEADER, "make/empty": ""})
        project.write({"build.ninja": NINJA % commands, "Makefile": MAKEFILE % commands})
        self.temporary = Path(tempfile.mkdtemp(dir=project.root.parent))
        project.environ |= {MARK: str(project.root), "KERNELKILN_BUILD": str(self.temporary / "run")}

    def processes(self):
        """All that the run has started, wherever they are by now."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == str(self.project.root) and process.status() != "zombie":
                    found.append(process)
        return found

    def kind_of(self, process, front):
        name, words = process.name(), process.cmdline()
        if process.pid == front.pid:
            return "front"
        if name.startswith("python"):
            return "service" if "run" in words else "worker"
        return {"ninja": "tool", "make": "tool", "nvcc": "compiler", "g++": "compiler"}.get(name, "step")

    def send_one(self, chance, front):
        """Returns the kind of process that it may have ended."""
        kind, number, found = chance.choice(KINDS), signal.Signals["SIG" + chance.choice(SIGNALS)], []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found += [process] if self.kind_of(process, front) == kind.replace("group", "front") else []
        if not found:
            return None
        victim, send = chance.choice(found).pid, os.killpg if kind == "group" else os.kill
        with contextlib.suppress(ProcessLookupError):
            send(victim, number)
            self.sent[kind] += 1
            # The service alone is left stopped: nobody else would know to wake it.
            if number == signal.SIGSTOP and kind != "service":
                time.sleep(chance.random())
                send(victim, signal.SIGCONT)
        return None if number == signal.SIGSTOP else kind

    def play(self, seed):
        chance, project, base = random.Random(seed), self.project, 10 * (seed + 1)
        tool, context = chance.choice(["ninja", "make"]), f"seed {seed}"
        project.write({"src/base.h": f"#define BASE {base}\n"})
        with tempfile.TemporaryFile("w+") as log:
            front = subprocess.Popen(
                [*RUN, chance.choice(["fuse=3", "fuse=3", "fuse=off"]), "--", tool, f"-j{chance.choice([1, 4])}"],
                cwd=project.root, env=project.environ, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
                start_new_session=True,
            )  # fmt: skip
            wait_until(lambda: front.poll() is not None or any(each.name() == tool for each in self.processes()))
            hit = set()
            for _ in range(chance.randint(1, 4)):
                time.sleep(chance.random() * 0.9)
                hit.add(self.send_one(chance, front))
            wait_until(lambda: front.poll() is not None and not self.processes(), STALL_SECONDS)
            log.seek(0)
            output = log.read()
        assert "Traceback" not in output, f"{context}: {output}"
        assert front.returncode == 0 or hit - {None, "service", "worker"}, f"{context}: only ours were hit: {output}"
        self.outcomes["failed" if front.returncode else "ended well"] += 1
        project.run(tool, "-j2")
        assert returned(project.root / tool / "all.so", *NAMES) == [base + n for n in (1, 2, 3, 4)], context


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        Path(top, "root").mkdir()
        rounds = Rounds(Project(Path(top, "root"), clean_environment(Path(top, "cache"))), sys.argv[1])
        for number in range(int(sys.argv[2]), int(sys.argv[2]) + int(sys.argv[3])):
            rounds.play(number)
            print(number, dict(rounds.outcomes), dict(rounds.sent), flush=True)
