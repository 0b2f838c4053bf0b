"""Families and targets into instances."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from kernelkiln.base.errors import KilnError, Problems
from kernelkiln.compilers.nvcc.flags import language_of, parse
from kernelkiln.frontends.manifest.axes import Value
from kernelkiln.frontends.manifest.expressions import Condition
from kernelkiln.frontends.manifest.family import Family, Rule
from kernelkiln.frontends.manifest.instances import Expansion, Instance, Skip, Variant
from kernelkiln.frontends.manifest.options import Options
from kernelkiln.frontends.manifest.sources import SourceFile
from kernelkiln.frontends.manifest.tuned import Winners
from kernelkiln.model.arch import Target, adapt, merge
from kernelkiln.model.items import HOST, Kind
from kernelkiln.model.version import Version
from kernelkiln.settings import UNLIMITED

MAX_GENERATED_CHARACTERS = 256 * 2**20
Variables = Mapping[str, object]


def instance_name(family: Family, point: Sequence[Value]) -> str:
    return "_".join([family.name, *[value.word for value in point]])


def _key(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="surrogateescape")).hexdigest()[:24]


def _picks_file(rule: Rule, path: str) -> bool:
    return not rule.files or any(fnmatchcase(path, glob) or fnmatchcase(path, f"*/{glob}") for glob in rule.files)


class _Expander:
    def __init__(self, targets: Sequence[Target], cuda: Version, supported: Collection[str]) -> None:
        self.targets, self.cuda, self.supported = targets, cuda, supported
        self.instances: list[Instance] = []
        self.skipped: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        self.notes: dict[str, None] = {}
        self.launcher_targets: dict[str, tuple[Target, ...]] = {}
        self.served: dict[str, set[str]] = defaultdict(set)
        self.characters = 0
        self._variants: dict[object, Variant] = {}

    def skip(self, family: Family, arch: str, why: str, name: str | None = None) -> None:
        self.skipped[family.name, arch, why].extend([name] if name else [])

    def fitting(self, family: Family, needs: Sequence[Target], name: str | None = None) -> tuple[Target, ...]:
        found = []
        for target in self.targets:
            adapted = adapt(target, needs, self.supported)
            if adapted is None:
                self.skip(family, target.name, "needs " + " or ".join(need.sm for need in needs), name)
            elif family.min_cuda and self.cuda < family.min_cuda:
                self.skip(family, target.name, f"needs CUDA {family.min_cuda}", name)
            else:
                found.append(adapted)
                self.served[adapted.sm].add(target.sm)
                if adapted != target:
                    self.notes[f"{family.name} needs a suffix: {target.name} becomes {adapted.name} for it"] = None
        return merge(found)

    def rules_for(self, family: Family, variables: Variables, name: str, arch: str, file: str) -> list[Rule] | None:
        """The rules that apply, or None if the instance is dropped for this architecture."""
        for when, why in family.excludes:
            if when(variables):
                self.skip(family, arch, why, name)
                return None
        rules = [r for r in family.rules if (_picks_file(r, file) if file else not r.files) and r.when(variables)]
        if too_new := [rule.min_cuda for rule in rules if rule.min_cuda and self.cuda < rule.min_cuda]:
            self.skip(family, arch, f"needs CUDA {max(too_new)}", name)
            return None
        return rules

    def variant(self, family: Family, kind: Kind, targets: tuple[Target, ...], rules: Sequence[Rule]) -> Variant:
        options = sum((rule.options for rule in rules), family.options + Options())
        limit = _most_members(family, rules, UNLIMITED if kind is Kind.GENERATED else 1)
        identity = (family.name, kind, targets, options, limit)
        if identity not in self._variants:
            self._variants[identity] = Variant(family, kind, targets, options, limit)
        return self._variants[identity]

    def target_variables(self, target: Target | None) -> dict[str, object]:
        return {"sm": target.number if target else 0, "arch": target.sm if target else HOST, "cuda": self.cuda}

    def add_launchers(self, family: Family) -> None:
        self.launcher_targets[family.name] = self.fitting(family, family.needs)
        self.notes |= dict.fromkeys(family.notes)
        for target in self.launcher_targets[family.name]:
            by_rules: dict[tuple[int, ...], tuple[Variant, dict[str, object]]] = {}
            fixed, arch = self.target_variables(target) | {"file": ""}, target.name
            tables = [table for table in family.tables if table.applies_to(target)]
            winners = Winners(tables, family.operator, family.space.axes) if tables and family.operator else None
            for point in family.space.points():
                name = instance_name(family, point)
                variables = fixed | dict(zip(family.space.axes, [value.seen for value in point], strict=True))
                rules = self.rules_for(family, variables, name, arch, "")
                if rules is None:
                    continue
                choice = tuple(map(id, rules))
                if choice not in by_rules:
                    variant = self.variant(family, Kind.GENERATED, (target,), rules)
                    by_rules[choice] = variant, {key: value for rule in rules for key, value in rule.let.items()}
                variant, lets = by_rules[choice]
                self.add_launcher(name, variant, point, variables | lets, rules, winners)

    def add_launcher(
        self,
        name: str,
        variant: Variant,
        point: tuple[Value, ...],
        variables: Variables,
        rules: Sequence[Rule],
        winners: Winners | None,
    ) -> None:
        family = variant.family
        template = next((rule.call for rule in reversed(rules) if rule.call), family.call)
        if template is None:
            raise KilnError(
                f"{family.manifest}: call: no rule sets it for {name} on {variant.arch}; add a default `call`"
            )
        call = template.render(variables, name).strip()
        body = family.template.render(variables, name) if family.template else ""
        self.characters += len(call) + len(body)
        if self.characters > MAX_GENERATED_CHARACTERS:
            raise KilnError(f"{family.manifest}: templates pass the limit of 256 MiB in all; move code into a header")
        chosen = family.precompile
        precompiled = chosen is None or (
            chosen(variables) if isinstance(chosen, Condition) else any(fnmatchcase(name, glob) for glob in chosen)
        )
        if winners:
            precompiled = winners.keeps([value.label for value in point], precompiled)
        key = _key(name, call, body)
        self.instances.append(Instance(name, variant, key, len(self.instances), point, call, body, "", precompiled))

    def add_file(self, family: Family, file: SourceFile) -> None:
        name = f"{family.name}_{file.word}"
        own_flags = [flag for rule in family.rules if _picks_file(rule, file.path) for flag in rule.options.flags]
        kind = Kind(language_of(file.path, parse([*family.options.flags, *own_flags])))
        own_needs = [rule.needs for rule in family.rules if rule.needs and _picks_file(rule, file.path)]
        fitting = self.fitting(family, own_needs[-1], name) if own_needs else self.fitting(family, family.needs)
        # Host code is compiled once, and only if some target uses its family.
        candidates: Sequence[Target | None] = fitting if kind.is_cuda or not fitting else [None]
        kept, chosen = [], set[int]()
        for target in candidates:
            variables = {**dict.fromkeys(family.space.axes), **self.target_variables(target), "file": file.path}
            picked = self.rules_for(family, variables, name, target.name if target else HOST, file.path)
            if picked is not None:
                kept.append(target)
                chosen.update(map(id, picked))
        if not kept:
            return
        rules = [rule for rule in family.rules if id(rule) in chosen]
        variant = self.variant(family, kind, tuple(filter(None, kept)), rules)
        self.instances.append(Instance(name, variant, _key(name, file.path, ""), len(self.instances), source=file.path))

    def check_every_target_has_code(self) -> None:
        compiled = {target.sm for variant in self._variants.values() for target in variant.targets}
        if not compiled and self.instances:
            return
        served = {asked for name in compiled for asked in self.served[name]}
        problems = Problems()
        for target in self.targets:
            if target.sm not in served:
                names = (target.name, f"{target.name}a", f"{target.name}f")
                reasons = "; ".join(f"{family}: {why}" for family, arch, why in self.skipped if arch in names)
                problems.add(target.name, f"no kernel is left for it ({reasons}). Drop it from arch=, or add a family")
        problems.raise_any()


def _most_members(family: Family, rules: Sequence[Rule], default: int) -> int:
    """A rule's `fuse = true` keeps the family's bound, if that allows fusing at all."""
    limit = family.most_members or default
    ruled = next((rule.fuse for rule in reversed(rules) if rule.fuse is not None), None)
    if ruled is False:
        return 1
    return UNLIMITED if ruled and limit == 1 else limit


def expand(
    families: Sequence[Family],
    targets: Sequence[Target],
    cuda: Version,
    supported: Collection[str],
    allow_empty: bool = False,
) -> Expansion:
    expander, problems = _Expander(targets, cuda, supported), Problems()
    for family in families:
        try:
            if len(family.space):
                expander.add_launchers(family)
            for file in family.sources:
                expander.add_file(family, file)
        except KilnError as error:
            problems.add(family.manifest, str(error).removeprefix(f"{family.manifest}: "))
    problems.raise_any()
    if not allow_empty:
        expander.check_every_target_has_code()
    return Expansion(
        targets=tuple(targets),
        instances=tuple(expander.instances),
        skipped=tuple(Skip(*key, tuple(names)) for key, names in expander.skipped.items()),
        notes=tuple(expander.notes),
        launcher_targets=expander.launcher_targets,
    )
