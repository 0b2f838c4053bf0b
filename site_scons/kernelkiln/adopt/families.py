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

from kernelkiln.adopt.database import Compilation
from kernelkiln.cuda.arch import Target, merge
from kernelkiln.manifest.sources import SUFFIXES, read_sources
from kernelkiln.plan.prologue import split_source

Table = dict[str, Any]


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


def _name(files: Sequence[str], prologue: str, taken: Mapping[str, object]) -> str:
    headers = re.findall(r'include\s*["<]([^">]+)', prologue)
    word = Path(headers[-1]).stem if headers else Path(files[0]).stem if len(files) == 1 else Path(files[0]).parent.name
    word = re.sub(r"^(?=\d)", "k", re.sub(r"[^A-Za-z0-9]+", "_", word).strip("_")[:60]) or "sources"
    return next(name for number in range(1, len(taken) + 2) if (name := word + f"{number}" * (number > 1)) not in taken)


def all_targets(files: Mapping[str, Compilation]) -> tuple[Target, ...]:
    return merge(target for compilation in files.values() for target in compilation.targets)


def family_tables(files: Mapping[str, Compilation], root: Path, kernels: str) -> dict[str, Table]:
    """The contents of a kernel.toml for each family's name."""
    prologues = {}
    for source in read_sources([file for file in files if file.endswith(SUFFIXES[0])], root, with_text=True):
        if source.text and (split := split_source(source.text, source.path)):
            prologues[source.path] = split.prologue
    shared = Counter((files[file], prologue) for file, prologue in prologues.items())
    groups = defaultdict(list)
    for file, compilation in sorted(files.items()):
        prologue = prologues.get(file, "")
        groups[compilation, prologue if shared[compilation, prologue] > 1 else ""].append(file)

    tables: dict[str, Table] = {}
    for (compilation, prologue), members in groups.items():
        name = _name(members, prologue, tables)
        defines = dict(compilation.defines)
        module = defines.pop("TORCH_EXTENSION_NAME", "") if compilation.torch else ""
        # An include folder is looked for beside the manifest first, where a name such as "." would also be found.
        include = [
            path if os.path.isabs(path) else os.path.relpath(root / path, root / kernels / name)
            for path in compilation.include
        ]
        table = {
            "sources": _patterns(members, root),
            "arch": _needs(compilation.targets, all_targets(files)),
            "fuse": bool(prologue),
            "rdc": compilation.rdc,
            "torch": compilation.torch,
            "module": module,
            "flags": list(compilation.flags),
            "include": include,
            "defines": defines,
        }
        tables[name] = {key: value for key, value in table.items() if value}
    return tables
