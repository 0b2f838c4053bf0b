"""Grouping a tree's files into families, by their flags and the header that they share."""

from __future__ import annotations

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from kernelkiln.frontends.adopt.compilation import Compilation
from kernelkiln.frontends.adopt.database import Binary
from kernelkiln.model.arch import Target, merge
from kernelkiln.sharing.fusing.prologue import read_source, split_source

Table = dict[str, Any]
Files = Mapping[tuple[Binary, str], Compilation]


def _needs(own: Sequence[Target], everything: Sequence[Target]) -> list[str]:
    """What picks `own` from `everything`, as nearly as needs can."""
    if not own or {target.sm for target in own} == {target.sm for target in everything}:
        return [target.sm for target in own] if all(target.suffix for target in own) else []
    oldest_plain = [target.sm for target in own if not target.suffix][:1]
    return oldest_plain + [target.sm for target in own if target.suffix]


def _patterns(files: Sequence[str], root: Path) -> list[str]:
    """A glob where it picks exactly these files of a folder, so that new ones join by themselves."""
    by_place = defaultdict(list)
    for file in files:
        by_place[os.path.dirname(file), os.path.splitext(file)[1]].append(file)
    patterns: list[str] = []
    for (folder, suffix), members in by_place.items():
        columns = zip(*(Path(member).stem.split("_")[:-1] for member in members), strict=False)
        common = "".join(f"{words[0]}_" for words in takewhile(lambda words: len(set(words)) == 1, columns))
        candidates = (glob.escape(os.path.join(folder, start)) + f"*{suffix}" for start in ("", common))
        exact = [text for text in candidates if sorted(glob.glob(text, root_dir=root)) == sorted(members)]
        patterns += exact[:1] if exact and len(members) > 1 else map(glob.escape, members)
    return patterns


def _word(text: str) -> str:
    return re.sub(r"^(?=\d)", "k", re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:60])


def _name(files: Sequence[str], binary: Binary, prologue: str, taken: Mapping[str, object]) -> str:
    """The files' folder. Where that is taken, also their one file or their header."""
    folder = _word(os.path.basename(os.path.commonpath([os.path.abspath(f"/{os.path.dirname(f)}") for f in files])))
    folder = folder or _word(binary.name.rpartition(".")[2]) or "sources"
    headers = re.findall(r'include\s*["<]([^">]+)', prologue)
    detail = _word(Path(files[0] if len(files) == 1 or not headers else headers[-1]).stem)
    numbered = (f"{folder}_{detail}{number}" for number in range(2, len(taken) + 3))
    return next(name for name in (folder, f"{folder}_{detail}", *numbered) if name not in taken)


def all_targets(files: Files) -> tuple[Target, ...]:
    return merge(target for compilation in files.values() for target in compilation.targets)


def family_tables(files: Files, root: Path, kernels: str) -> dict[str, Table]:
    """The contents of a kernel.toml for each family's name. Of several libraries, each keeps its own file."""
    prologues = {}
    for _, file in files:
        if file.endswith(".cu") and (split := split_source(read_source(str(root / file)), file)):
            prologues[file] = split.prologue
    shared = Counter((binary, compilation, prologues.get(file)) for (binary, file), compilation in files.items())
    groups = defaultdict(list)
    for (binary, file), compilation in sorted(files.items(), key=lambda entry: (entry[0][1], entry[0][0].name)):
        prologue = prologues.get(file, "")
        groups[binary, compilation, prologue if shared[binary, compilation, prologue] > 1 else ""].append(file)
    libraries = {binary.name for binary, _ in files if not binary.is_module}
    targets = all_targets(files)
    tables: dict[str, Table] = {}
    for (binary, compilation, prologue), members in groups.items():
        name = _name(members, binary, prologue, tables)
        # An include folder is looked for beside the manifest first, where a name such as "." would also be found.
        include = [
            path if os.path.isabs(path) else os.path.relpath(root / path, root / kernels / name)
            for path in compilation.include
        ]
        implied = ["TORCH_EXTENSION_NAME"] if binary.is_module and compilation.torch else []
        table = {
            "sources": _patterns(members, root),
            "arch": _needs(compilation.targets, targets),
            "fuse": bool(prologue),
            "rdc": compilation.rdc,
            "torch": compilation.torch,
            "module": binary.name if binary.is_module else "",
            "shared-library": binary.name if len(libraries) > 1 and not binary.is_module else "",
            "flags": list(compilation.flags),
            "include": include,
            "defines": {macro: body for macro, body in compilation.defines if macro not in implied},
            "link": [entry for entry in binary.link if len(libraries) > 1 or entry not in libraries],
        }
        tables[name] = {key: value for key, value in table.items() if value}
    return tables
