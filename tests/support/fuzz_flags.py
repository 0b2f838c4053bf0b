"""Random nvcc commands, read by our grammar and by `nvcc --dryrun`.

`PYTHONPATH=tests python -m support.fuzz_flags NVCC FIRST_SEED SEEDS` runs more of them than the tests do.
"""

import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.arguments import OPERAND, given, words_of
from kernelkiln.compilers.gcc.flags import parse_host
from kernelkiln.compilers.nvcc import flags
from kernelkiln.frontends.commands.command import read_compile
from kernelkiln.frontends.commands.invocation import Invocation

ODD = [*"abab=/.", " ", ",", '"', "'", "\\", "\\,", '\\"', "\\\\", "é", "-", "\\$"]
LISTS = [
    ("-D", "--define-macro"),
    ("-U", "--undefine-macro"),
    ("-I", "--include-path"),
    ("-isystem", "--system-include"),
    ("-include", "--pre-include"),
]
VALUES = [
    (("-O", "--optimize"), ["0", "3"]),
    (("-std", "--std"), ["c++17", "c++20"]),
    (("-x", "--x"), ["cu", "cu", "c++"]),
    (("-t", "--threads"), ["0", "2", "x", ""]),
    (("-arch", "--gpu-architecture"), ["sm_80", "sm_90a"]),
    (("-gencode", "--generate-code"), ["arch=compute_80,code=sm_80", "arch=compute_90,code=[sm_90,compute_90]"]),
    (("-rdc", "--relocatable-device-code"), ["true", "false"]),
    (("-Xcompiler", "--compiler-options"), ["-Wall,-fPIC", "'-Wextra' -fwrapv", '"-DH=1,2"', "-Ih\\,i", "-I,-o"]),
    (("-Xptxas", "--ptxas-options"), ["-v", "-O2,-v"]),
    (("-o", "--output-file"), ["o.o", "d.x/o", ".o", "o p.q.r", "-c"]),
    (("-MF", "--dependency-output"), ["o.d", "a,b", "-o"]),
    (("-MT", "--dependency-target-name"), ["t", "-c"]),
    (("-l", "--library"), ["m", "ineinfo"]),
]
SWITCHES = [
    "-MD",
    "-MD",
    "-MMD",
    "-MP",
    "-g",
    "-w",
    "-lineinfo",
    "--use_fast_math",
    "-dc",
    "-dw",
    "-c",
    "-Wall",
    "-fwrapv",
    "-m64",
    "-Wconversion",
    "-Ofast",
    "-E",
]
SOURCES = ["k.cu", "k.cu", "k.cu", "./k.cu", "./k.cu", "d.x/k.l.cu", "d.x/k.l.cu", "k.cpp", "d.x/k"]
COMPARED = ("-D", "-U", "-I", "-isystem", "-include")
# In the order in which nvcc is to pass them on.
OTHER_HOST_FLAG = re.compile(r"-(?:O\d|Ofast|Wall|Wextra|fPIC|fwrapv|w|g|std=.*)")


def odd_text(chance):
    return "z" + "".join(chance.choices(ODD if chance.random() < 0.35 else "ab", k=chance.randint(0, 4)))


def spelled(chance, names, value):
    name = chance.choice(names)
    return chance.choice([[name, value], [f"{name}={value}"], [name + value] if len(name) == 2 else [name, value]])


def random_flags(chance, folder, depth=0):
    words = []
    for _ in range(chance.randint(0, 4)):
        kind = chance.random()
        if kind < 0.4:
            words += spelled(chance, chance.choice(LISTS), odd_text(chance))
        elif kind < 0.65:
            names, values = chance.choice(VALUES)
            words += spelled(chance, names, chance.choice(values))
        elif kind < 0.85 or depth > 1:
            words.append(chance.choice(SWITCHES))
        else:
            name, inner = f"options{chance.randrange(10**6)}", random_flags(chance, folder, depth + 1)
            quoted = (f'"{word}"' if chance.random() < 0.3 else word for word in inner)
            (folder / name).write_text("".join(word + chance.choice([" ", "\n", "\t", "\r\n"]) for word in quoted))
            words += spelled(chance, ("-optf", "--options-file"), name)
    return words


def dry_run(nvcc, words, folder, environ):
    """The steps as the shell splits them, or None if nvcc or its shell refuses. Temporary names have no numbers."""
    done = subprocess.run([nvcc, "--dryrun", *words], cwd=folder, env=environ, capture_output=True, text=True)
    if done.returncode:
        return None
    listing = re.sub(r"tmpxft_\w{8}_\w{8}-\d+", "tmp", re.sub(r" > \S+ +2> ?\S+", "", done.stderr))
    lines = re.findall(r"^#\$ (?!\w+=|rm )(.*)", listing, re.MULTILINE)
    depfiles = [["depfile", line.partition("> ")[2]] for line in lines if line.startswith("-- Filter")]
    script = "".join(f"printf '%s\\0' {line}; echo\n" for line in lines if not line.startswith("-- Filter"))
    split = subprocess.run(["sh", "-c", script], cwd=folder, capture_output=True, text=True)
    steps = [line.split("\0")[:-1] for line in split.stdout.splitlines()]
    return None if split.returncode or len(steps) + len(depfiles) != len(lines) else steps + depfiles


def host_view(words):
    """The flags that the fuzzer's commands can give the host compiler, by kind."""
    parsed = parse_host(words)
    own = re.compile(r"__|CUDA_DOUBLE|/.*/include|cuda_runtime\.h")
    by_name = {name: [value for value in given(parsed, name) if not own.match(value)] for name in COMPARED}
    return by_name | {"others": [flag.name for flag in parsed if OTHER_HOST_FLAG.fullmatch(flag.name)]}


def check(nvcc, seed, folder):
    """Raises if we read the command in another way than nvcc does. Returns what became of it."""
    chance, environ = random.Random(seed), {"PATH": os.environ["PATH"], "TMPDIR": str(folder)}
    (folder / "d.x").mkdir(exist_ok=True)
    for old in folder.glob("options*"):
        old.unlink()
    for source in SOURCES:
        (folder / source).touch()
    parts = [random_flags(chance, folder), ["-c"], [chance.choice(SOURCES)], random_flags(chance, folder)]
    parts += [["-forward-unknown-to-host-compiler"]] * (chance.random() < 0.7)
    words = [word for part in chance.sample(parts, len(parts)) for word in part]
    if chance.random() < 0.2:
        environ[chance.choice(["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"])] = " ".join(random_flags(chance, folder))
    invocation, steps = Invocation(str(folder), [nvcc, *words]), dry_run(nvcc, words, folder, environ)
    files = {path.name: path.read_text() for path in folder.glob("options*")}
    context = f"seed {seed}: {words} {environ} {files}"
    try:
        command = read_compile(invocation, environ)
    except KilnError:
        return "left to nvcc"
    rewritten = dry_run(nvcc, [*words_of(command.flags), "-c", command.source, "-o", command.output], folder, environ)
    if steps is None:
        assert rewritten is None, f"nvcc refuses it, and takes what a worker would pass: {context}"
        return "refused"
    if rewritten is None:
        return "left to nvcc"
    host_pass = next((step for step in steps if "-E" in step and step[-1].endswith(".cpp4.ii")), None)
    is_cuda = flags.language_of(command.source, command.meaning) == "cu"
    assert bool(host_pass) == is_cuda, f"nvcc takes the file for another language: {context}"
    if not is_cuda:
        return "served whole"
    depfile = [["depfile", command.depfile.path]] if command.depfile else []
    assert sorted(rewritten + depfile) == sorted(steps), f"a worker would run other steps: {context}"
    assert given(parse_host(host_pass[1:]), OPERAND)[-1] == command.source, context
    ours, theirs = host_view(flags.passed_to_host(command.meaning)), host_view(host_pass[1:])
    assert ours == theirs, f"{ours} is not {theirs}: {context}"
    return "served"


if __name__ == "__main__":
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as temporary:
        for number in range(int(sys.argv[2]), int(sys.argv[2]) + int(sys.argv[3])):
            try:
                outcomes[check(sys.argv[1], number, Path(temporary))] += 1
            except AssertionError as difference:
                outcomes["different"] += 1
                print(difference)
    print(dict(outcomes))
    sys.exit(bool(outcomes["different"]))
