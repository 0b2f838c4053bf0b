"""A stand-in for nvcc and its programs. Each launcher it makes returns a hash of its call and its headers.

The variable `fake_nvcc` holds JSON that says how a compile behaves: `seconds`, `fixed_mib`, `each_mib`, the chances of
being `killed` or finding the disk `full` (with a `seed`), an instance that `crashes` it, and a `gate` file that holds
back the instances in `gated` until it exists. Each compile appends a line to `log`, and its start and end to `steps`.
A name in capitals would make the variable an input of each compile.
"""

import json
import os
import random
import re
import signal
import sys
import time
import zlib

name, words = os.path.basename(sys.argv[0]), sys.argv[1:]
told = json.loads(os.environ.get("fake_nvcc", "{}"))  # noqa: SIM112
STUB = """
asm(".section .nv_fatbin, \\"a\\"\\n.quad 0\\n.text");
static void __nv_cudaEntityRegisterCallback(void **handle) {}
__attribute__((constructor)) static void start() { __nv_cudaEntityRegisterCallback(nullptr); }
#pragma GCC diagnostic pop
"""


def value_of(flag):
    return words[words.index(flag) + 1]


def write(path, text):
    with open(path, "w") as stream:
        stream.write(text)


def list_steps():
    """cicc does all the work. The other steps are the real preprocessor and compiler, and programs that do nothing."""
    folders = " ".join(f'"{word}"' for word in words if word.startswith("-I"))
    here, unit = os.path.dirname(sys.argv[0]), f"{value_of('--keep-dir')}/unit"
    names = f'--orig_src_file_name a --module_id_file_name "{unit}.id" --stub_file_name "{unit}.stub.c"'
    preprocess = f'gcc -E -x c++ -nostdinc -I"{here}/../include" {folders} "{value_of("-c")}"'
    print(f'#$ {preprocess} -o "{unit}.cpp4.ii"')
    print(f'#$ "{here}/cudafe++" {names} --gen_c_file_name "{unit}.cpp" "{unit}.cpp4.ii"')
    print(f'#$ {preprocess} -o "{unit}.cpp1.ii"')
    print(f'#$ "{here}/cicc" {names} "{unit}.cpp1.ii" -o "{unit}.ptx"')
    print(f'#$ "{here}/fatbinary" --create="{unit}.fatbin" --embedded-fatbin="{unit}.fatbin.c"')
    print(f'#$ gcc -pipe -fPIC -c -x c++ "{unit}.cpp" -o "{value_of("-o")}"')


def behave(names, output):
    if "log" in told:
        with open(told["log"], "a") as log:
            log.write(
                json.dumps({"pid": os.getpid(), "names": names, "node": os.environ.get("SLURMD_NODENAME")}) + "\n"
            )
    held = b"x" * ((told.get("fixed_mib", 0) + told.get("each_mib", 0) * len(names)) * 2**20)
    for step, seconds in ((1, told.get("seconds", 0)), (-1, 0)):
        with open(told.get("steps", os.devnull), "a") as steps:
            steps.write(f"{time.time()} {step}\n")
        time.sleep(seconds)
    while set(told.get("gated", ())) & set(names) and not os.path.exists(told["gate"]):
        time.sleep(0.02)
    del held
    chance = random.Random(f"{told.get('seed')} {output}")
    if told.get("crashes") in names:
        sys.exit("nvcc error   : 'cicc' died due to signal 11 (Invalid memory reference)")
    for fault in ("killed", "full"):
        if chance.random() < told.get(fault, 0):
            write(output, ".vers")
            if fault == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            sys.exit(f"{output}: fatal error: closing it failed: No space left on device")


def compile_launchers():
    with open(next(word for word in words if word.endswith(".ii"))) as stream:
        text = stream.read()
    launchers = re.findall(r"int (\w+)\(.*\) \{\n  try \{ return (.*?);", text)
    contents = b""
    for header in dict.fromkeys(re.findall(r'^# 1 "(.*\.cuh)"', text, re.MULTILINE)):
        with open(header, "rb") as stream:
            contents += stream.read()
    # A trial has no launcher, and a look at one member of a unit ends with the stub.
    if launchers and not value_of("--stub_file_name").endswith(".last.stub.c"):
        behave([entry.partition("_")[2] for entry, _ in launchers], value_of("-o"))
    results = ((entry, zlib.crc32(contents + call.encode()) >> 1) for entry, call in launchers)
    write(value_of("-o"), ".version 9.0\n")
    write(value_of("--stub_file_name"), "".join(f'extern "C" int {e}() {{ return {n}; }}\n' for e, n in results) + STUB)


if "--version" in words:
    version = told.get(f"{name}_version", "13.0")
    print(f"Cuda compilation tools, release {version}, V{version}.1")
elif "--help" in words:
    print("'sm_80', 'sm_90', 'sm_90a'")
elif "-ptx" in words and "refusal" in told:
    sys.exit(told["refusal"])
elif "-c" in words and "--dryrun" in words:
    list_steps()
elif name == "cicc":
    compile_launchers()
