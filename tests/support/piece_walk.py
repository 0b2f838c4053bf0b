"""One file of kernels that share device state, edited kernel by kernel, in pieces against plain nvcc."""

import difflib
import random
import re
import subprocess
from collections import Counter

from kernelkiln.toolkits.gpus import gpu_numbers
from support import kernel_code
from support.embedded_ptx import embedded_ptx, without_module_id
from support.kernel_code import Kernel
from support.projects import Project, clean_environment

FLAGS = ("", "", "-O2 -lineinfo", "-rdc=true", "-std=c++14", "-std=c++20 -use_fast_math", "-g", "-rdc=true -lineinfo")
TARGETS = ((90,), (90,), (90,), (80, 90))
# cicc takes long enough over this for an edit to be worth pieces. The host's pass does not see it.
BALLAST = """\
#ifdef __CUDA_ARCH__
template <int N> __device__ constexpr int spin() {
  int x = 0;
  for (int i = 0; i < 20000; ++i) x = (x * 3 + i + N) % 1009;
  return x;
}
template <int M, int... N> __device__ int spun(std::integer_sequence<int, N...>) {
  int all[] = {std::integral_constant<int, spin<100 * M + N>()>::value...};
  return all[0];
}
#endif
"""
USES_BALLAST = "\n#ifdef __CUDA_ARCH__\nx += spun<N>(std::make_integer_sequence<int, 70>());\n#endif\n"


def warnings_in(said):
    """A template's warning names its first instance, so only the place and the number count."""
    return sorted(re.findall(r"^(\S+\(\d+\): warning #\d+)", said, re.MULTILINE))


def _difference(theirs, own):
    lines = difflib.unified_diff(str(theirs).split(";"), str(own).split(";"), n=0)
    return [line for line in lines if line[0] in "+-"][2:10]


def _symbols(path):
    listing = without_module_id(subprocess.check_output(["nm", path], text=True), path)
    return sorted(re.sub(r"(__fatbinwrap|LinkedBinary)\w+", r"\1", row[17:]) for row in listing.splitlines())


def build_and_compare(project, cuda, flags, *variables, source="a.cu"):
    """Compile plainly and under `run`, and assert that nothing differs. On a GPU both programs run too.

    Returns what the run said.
    """
    nvcc = [f"{cuda}/bin/nvcc", "-Xfatbin=-compress=false", *flags.split()]
    said = {
        "plain": project.run(*nvcc, "-c", source, "-o", "plain.o"),
        "ours": project.kiln("run", *variables, "--", *nvcc, "-c", source, "-o", "ours.o"),
    }
    assert "compiled 1 file" in said["ours"] or "1 from the cache" in said["ours"], said["ours"]
    theirs, own = (embedded_ptx(project.root / f"{name}.o") for name in said)
    differing = {
        key: _difference(theirs.get(key), own.get(key)) for key in theirs | own if theirs.get(key) != own.get(key)
    }
    assert theirs and not differing, f"{differing}\n{said['ours']}"
    theirs, own = (_symbols(project.root / f"{name}.o") for name in said)
    assert own == theirs, f"{set(own) ^ set(theirs)}\n{said['ours']}"
    assert warnings_in(said["ours"]) == warnings_in(said["plain"]), f"{said['ours']}\n{said['plain']}"
    if gpu_numbers()[:1] == [90] and "int main" in (project.root / source).read_text():
        for name in said:
            project.run(*nvcc, f"{name}.o", "-o", name)
        theirs, own = (subprocess.check_output(project.root / name, text=True) for name in said)
        assert own == theirs and "cudaSuccess" in own, f"{own} != {theirs}"
    return said["ours"]


class PieceWalk:
    """One walk in eight leaves the pieces to kernelkiln, and has a slow kernel."""

    changes = (*["one kernel"] * 6, *["its number"] * 4, "comment", "comment", "header", "flags", "pieces", "kernels")

    def __init__(self, top, seed, cuda):
        (top / "root").mkdir()
        self.project = Project(top / "root", clean_environment(top / "cache"))
        self.chance, self.cuda, self.counts, self.history = random.Random(seed), cuda, Counter(), []
        self.is_slow, self.start = self.chance.random() < 1 / 8, ""
        for kind in ("header", "flags", "pieces", "kernels"):
            self.change(kind)

    def statements(self):
        chance = self.chance
        chosen = chance.sample(list(kernel_code.STATEMENTS.values()), chance.randint(1, 4))
        chosen += chance.sample(list(kernel_code.DOUBTFUL.values()), int(chance.random() < 0.12))
        return tuple(statement.replace("@", str(chance.randint(2, 99))) for statement in chosen)

    def kernel(self):
        chance = self.chance
        instances, head = chance.choice([0, 0, 1, 2, 3]), chance.choice(kernel_code.HEADS)
        return Kernel(self.statements(), instances, head, chance.random() < 0.25, chance.choice(["\n  ", "\n\n", " "]))

    def change(self, kind):
        chance = self.chance
        if kind == "kernels":
            self.kernels = [self.kernel() for _ in range(chance.randint(3, 6))]
        elif kind == "header":
            header = kernel_code.HEADER.replace("SCALE", str(chance.randint(2, 9))) + BALLAST * self.is_slow
            self.project.write({"state.cuh": header})
        elif kind == "flags":
            targets = (f"-gencode=arch=compute_{n},code=[sm_{n},compute_{n}]" for n in chance.choice(TARGETS))
            self.flags = " ".join([chance.choice(FLAGS), *targets])
        elif kind == "pieces":
            self.pieces = "auto" if self.is_slow else chance.choice([2, 3, 3, 4, 8])
        elif kind == "comment":
            self.start += "// moved\n" * chance.choice([1, 10])
        else:
            number = chance.randrange(len(self.kernels))
            old = self.kernels[number].statements
            new = self.statements() if kind == "one kernel" else (*old[:4], f"x += {chance.randint(2, 99)};")
            self.kernels[number] = self.kernels[number]._replace(statements=new)

    def step(self):
        self.history.append(kind := self.chance.choice(self.changes))
        self.change(kind)
        text = kernel_code.program([*self.kernels, *[Kernel((USES_BALLAST,), 7)] * self.is_slow], self.start)
        self.project.write({"a.cu": text})
        try:
            said = build_and_compare(self.project, self.cuda, self.flags, f"pieces={self.pieces}")
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.flags} pieces={self.pieces} {self.history}\n{text}") from None
        is_divided, is_edit = bool(re.search(r"in \d+ pieces", said)), kind in ("one kernel", "its number")
        self.counts.update(
            {
                "steps": 1,
                "compiled in pieces": is_divided,
                "chose pieces by itself": is_divided and self.is_slow,
                **{
                    f"compiled whole: {why}": 1
                    for why in re.findall(r"compiled whole: (.*)", re.sub("'.*'", "X", said))
                },
                "edited one kernel": is_edit,
                "edited one kernel, and reused steps": is_edit and "cached step" in said,
                "ran on a GPU": gpu_numbers()[:1] == [90],
            }
        )
