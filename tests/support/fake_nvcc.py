"""A stand-in for nvcc and ptxas. Each launcher it makes returns a hash of its call and its headers.

FAKE_NVCC holds JSON that says how a compile behaves: `seconds`, `fixed_mib`, `each_mib`, the chances of being `killed`
or finding the disk `full` (with a `seed`), an instance that `crashes` it, and a `gate` file that holds back the
instances in `gated` until it exists. Each compile appends a line to `log`, and its start and end to `steps`.
"""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time
import zlib

words, told = sys.argv[1:], json.loads(os.environ.get("FAKE_NVCC", "{}"))
if "--version" in words:
    name = os.path.basename(sys.argv[0])
    version = told.get(f"{name}_version", "13.0")
    print(f"Cuda compilation tools, release {version}, V{version}.1")
elif "--help" in words:
    print("'sm_80', 'sm_90', 'sm_90a'")
elif "-ptx" in words and "refusal" in told:
    sys.exit(told["refusal"])
elif "-c" in words and "--dryrun" in words:
    # Only the preprocessor is listed, so a unit can be checked and the rest is left to this program.
    folders = " ".join(f'"{word}"' for word in words if word.startswith("-I"))
    source, scratch = words[words.index("-c") + 1], words[words.index("--keep-dir") + 1]
    print(f'#$ gcc -E -x c++ {folders} "{source}" -o "{scratch}/unit.cpp4.ii"')
elif "-c" in words:
    source, output = words[words.index("-c") + 1], words[words.index("-o") + 1]
    with open(source) as stream:
        text = stream.read()
    launchers = re.findall(r"int (\w+)\(.*\) \{\n  try \{ return (.*?);", text)
    names = [name.partition("_")[2] for name, _ in launchers]
    folder = next(word[2:] for word in words if word.startswith("-I"))
    headers = [os.path.join(folder, name) for name in re.findall(r'#include "(.*)"', text)]
    contents = b""
    for header in headers:
        with open(header, "rb") as stream:
            contents += stream.read()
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
    chance = random.Random(f"{told.get('seed')} {output}")
    if told.get("crashes") in names:
        sys.exit("nvcc error   : 'cicc' died due to signal 11 (Invalid memory reference)")
    for fault in ("killed", "full"):
        if chance.random() < told.get(fault, 0):
            with open(output, "wb") as half:
                half.write(b"\x7fELF")
            if fault == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            sys.exit(f"{output}: fatal error: closing it failed: No space left on device")

    code = "".join(
        f"int {name}() {{ return {zlib.crc32(contents + call.encode()) >> 1}; }}\n" for name, call in launchers
    )
    subprocess.run(["gcc", "-pipe", "-x", "c", "-c", "-", "-o", output], input=code.encode(), check=True)
    with open(words[words.index("-MF") + 1], "w") as depfile:
        depfile.write(f"{output} : {source} {' '.join(headers)}\n")
