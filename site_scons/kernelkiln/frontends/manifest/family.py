"""One `kernel.toml` into a Family."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kernelkiln.base.errors import KilnError, Problems
from kernelkiln.base.files import read_text
from kernelkiln.base.quantities import parse_size
from kernelkiln.base.toml import read_toml
from kernelkiln.frontends.manifest import models
from kernelkiln.frontends.manifest.axes import IDENTIFIER, Space, read_space
from kernelkiln.frontends.manifest.checking import MAX_MANIFEST_BYTES, check
from kernelkiln.frontends.manifest.expressions import BUILT_IN_NAMES, Condition, Template
from kernelkiln.frontends.manifest.operator import Operator, read_operator
from kernelkiln.frontends.manifest.options import Options, read_options
from kernelkiln.frontends.manifest.params import Param, parse_param
from kernelkiln.frontends.manifest.sources import Promised, SourceFile, find_sources, name_sources
from kernelkiln.frontends.manifest.tuned import TunedTable, read_tables
from kernelkiln.model.arch import Target
from kernelkiln.model.version import Version
from kernelkiln.settings import UNLIMITED
from kernelkiln.toolkits import spelling

T = TypeVar("T")
MANIFEST = "kernel.toml"


@dataclass(frozen=True)
class Rule:
    """One `[[rule]]`."""

    when: Condition
    files: tuple[str, ...]
    options: Options
    min_cuda: Version | None
    call: Template | None
    let: dict[str, models.Scalar]
    needs: tuple[Target, ...]
    fuse: bool | None


@dataclass(frozen=True)
class Family:
    """One `kernel.toml`. `most_members` bounds its units, and is None where the manifest leaves that open."""

    name: str
    manifest: str
    needs: tuple[Target, ...]
    min_cuda: Version | None
    options: Options
    headers: tuple[str, ...]
    params: tuple[Param, ...]
    call: Template | None
    template: Template | None
    space: Space
    precompile: Condition | tuple[str, ...] | None
    excludes: tuple[tuple[Condition, str], ...]
    rules: tuple[Rule, ...]
    most_members: int | None
    memory_bytes: int | None
    sources: tuple[SourceFile, ...]
    torch: bool
    module: str
    shared_library: str
    source_patterns: tuple[str, ...]
    template_file: str
    operator: Operator | None = None
    tables: tuple[TunedTable, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def destination(self) -> str:
        """What its `sources` are linked into: a module, a library of their own, or with "" the dispatcher."""
        return self.module or (self.shared_library and f"lib{self.shared_library}.so")

    @property
    def folder(self) -> str:
        return os.path.dirname(self.manifest)


def _parse_needs(given: str | Sequence[str]) -> tuple[Target, ...]:
    text = given if isinstance(given, str) else " ".join(given)
    return tuple(Target(need.number, need.suffix) for need in spelling.parse(text).targets) if text else ()


def _parse_fuse(given: bool | int | str | None) -> int | None:
    words = {"true": UNLIMITED, "auto": UNLIMITED, "on": UNLIMITED, "false": 1, "off": 1}
    if given is None or str(given).lower() in words:
        return words.get(str(given).lower())
    if not re.fullmatch("[1-9][0-9]{0,8}", str(given)):
        raise KilnError("write true, false or a positive number")
    return int(given)


class _Reader:
    """Turns the text inside a checked table into values, and notes each mistake under its key."""

    def __init__(self, kernel: models.KernelTable, folder: Path, root: Path, file: str, problems: Problems) -> None:
        self.kernel, self.folder, self.root, self.file, self.problems = kernel, folder, root, file, problems
        self.space = read_space(kernel, file, problems)
        self.when_names = [*self.space.axes, *BUILT_IN_NAMES, *(["file"] if kernel.sources else [])]
        self.template_names = [*self.when_names, *{name: None for rule in kernel.rule for name in rule.let}]

    def complain(self, key: str, what: str) -> None:
        self.problems.add(f"{self.file}: {key}", what)

    def attempt(self, key: str, parse: Callable[..., T], *arguments: object) -> T | None:
        try:
            return parse(*arguments)
        except KilnError as error:
            self.complain(key, str(error))
            return None

    def condition(self, key: str, source: str) -> Condition:
        where = f"{self.file}: {key}"
        return self.attempt(key, Condition, source, self.when_names, where) or Condition("false", (), where)

    def template(self, key: str, source: str | None) -> Template | None:
        return self.attempt(key, Template, source, self.template_names, f"{self.file}: {key}") if source else None

    def version(self, key: str, text: str) -> Version | None:
        return self.attempt(key, Version, text) if text else None

    def rule(self, key: str, rule: models.RuleTable) -> Rule:
        if rule.arch and (not rule.files or rule.when != "true"):
            self.complain(f"{key}.arch", "it needs `files`, and no `when`; drop instances with [[exclude]]")
        if rule.files and not self.kernel.sources:
            self.complain(f"{key}.files", "the family has no `sources`")
        for name in set(rule.let) & set(self.when_names):
            self.complain(f"{key}.let.{name}", "an axis or a built-in variable has this name; choose another")
        return Rule(
            when=self.condition(f"{key}.when", rule.when),
            files=rule.files,
            options=read_options(rule, self.folder, self.root, f"{self.file}: {key}.", self.problems),
            min_cuda=self.version(f"{key}.min-cuda", rule.min_cuda),
            call=self.template(f"{key}.call", rule.call),
            let=rule.let,
            needs=self.attempt(f"{key}.arch", _parse_needs, rule.arch) or (),
            fuse=rule.fuse,
        )

    def params(self) -> tuple[Param, ...]:
        parsed = (self.attempt(f"params[{i}]", parse_param, text) for i, text in enumerate(self.kernel.params))
        params = tuple(filter(None, parsed))
        for name, times in Counter(param.name for param in params).items():
            if times > 1:
                self.complain("params", f"two parameters are named '{name}'")
        return params

    def operator(self, params: Sequence[Param]) -> tuple[Operator | None, list[tuple[TunedTable, str]]]:
        """It, and its tuning tables with their notes."""
        table = self.kernel.operator
        if table is None:
            return None, []
        operator = read_operator(table, params, self.space, lambda k, w: self.complain(f"operator.{k}", w))
        if operator is None:
            return None, []
        tables = read_tables(self.folder, os.path.dirname(self.file), operator, self.space)
        return operator, self.attempt("operator", lambda: list(tables)) or []

    def check_shape(self) -> None:
        kernel = self.kernel
        if not kernel.call and not any(rule.call for rule in kernel.rule) and (self.space.axes or not kernel.sources):
            self.complain("call", "name the function to launch, or list existing files as `sources`")
        if kernel.module and not (kernel.sources and all(map(IDENTIFIER.fullmatch, kernel.module.split(".")))):
            self.complain("module", "it needs `sources`, and a Python name such as mylib._C")
        if kernel.shared_library and (
            kernel.module or not kernel.sources or not re.fullmatch(r"\w[\w.+-]*", kernel.shared_library, re.ASCII)
        ):
            self.complain("shared-library", "it needs `sources`, no `module`, and a plain name such as mylib-cuda")
        for index, header in enumerate(kernel.headers):
            if not header or re.search(r'["\n\0]', header):
                self.complain(f"headers[{index}]", "write a file's name, without quotes inside it")

    def family(self, shared: Options, torch: bool, promised: Promised | None) -> Family:
        kernel, folder = self.kernel, self.folder
        self.check_shape()
        fuse = self.attempt("fuse", _parse_fuse, kernel.fuse)
        paths = find_sources(kernel.sources, folder, self.root, f"{self.file}: sources", self.problems, promised)
        own = read_options(kernel, folder, self.root, f"{self.file}: ", self.problems)
        implied = Options(flags=("-rdc=true",) if kernel.rdc else (), include=(os.path.dirname(self.file),))
        text = kernel.template and self.attempt("template", read_text, folder / kernel.template, MAX_MANIFEST_BYTES)
        precompile, params = kernel.precompile, self.params()
        operator, tables = self.operator(params)
        return Family(
            name=folder.name,
            manifest=self.file,
            needs=self.attempt("arch", _parse_needs, kernel.arch) or (),
            min_cuda=self.version("min-cuda", kernel.min_cuda),
            options=shared + own + implied,
            headers=kernel.headers,
            params=params,
            call=self.template("call", kernel.call),
            template=self.template(f"template ({kernel.template})", text),
            space=self.space,
            precompile=self.condition("precompile", precompile) if isinstance(precompile, str) else precompile,
            excludes=tuple((self.condition(f"exclude[{i}].when", e.when), e.why) for i, e in enumerate(kernel.exclude)),
            rules=tuple(self.rule(f"rule[{index}]", rule) for index, rule in enumerate(kernel.rule)),
            most_members=fuse,
            memory_bytes=self.attempt("memory", parse_size, kernel.memory) if kernel.memory else None,
            sources=name_sources(paths),
            torch=torch or kernel.torch,
            module=kernel.module,
            shared_library=kernel.shared_library,
            source_patterns=kernel.sources,
            template_file=kernel.template,
            operator=operator,
            tables=tuple(table for table, _ in tables),
            notes=tuple(note for _, note in tables if note),
        )


def read_family(
    folder: Path, root: Path, shared: Options, torch: bool, problems: Problems, promised: Promised | None = None
) -> Family | None:
    file = os.path.relpath(folder / MANIFEST, root)
    if not IDENTIFIER.fullmatch(folder.name):
        problems.add(file, "the folder's name becomes a C name; use only letters, digits and _")
    try:
        data = read_toml(folder / MANIFEST, file)
    except KilnError as error:
        problems.add(file, str(error).removeprefix(f"{file}: "))
        return None
    kernel = check(data, models.KernelTable, file, problems)
    return _Reader(kernel, folder, root, file, problems).family(shared, torch, promised) if kernel else None
