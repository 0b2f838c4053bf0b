"""What an object holds, as the system's own tools say it."""

import re
import subprocess
from pathlib import Path

from kernelkiln.compilers.gcc.objects import ObjectFile
from kernelkiln.toolkits.binary import without_file_ids


def symbols(path, letters):
    """The names that `nm` gives one of these letters, less their files' ids."""
    rows = (line.split() for line in subprocess.check_output(["nm", path], text=True).splitlines())
    names = (re.sub(r"^_Z\d+(?=__device_stub_)", "_Z", row[-1]) for row in rows if row[1:] and row[-2] in letters)
    return set(map(without_file_ids, names))


def strong_symbols(path):
    return symbols(path, "TDBR")


def device_code(path):
    """Its fatbin."""
    file = ObjectFile(Path(path).read_bytes())
    return next(section.data for section in file.sections if section.name == ".nv_fatbin")
