"""What a build holds. The Python package, the audit and a release all read this one record."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from kernelkiln import __version__
from kernelkiln.base.errors import KilnError
from kernelkiln.frontends.manifest.backward import Backward
from kernelkiln.frontends.manifest.context import Context
from kernelkiln.frontends.manifest.family import Family
from kernelkiln.frontends.manifest.models import Scalar
from kernelkiln.frontends.manifest.outputs import Output, obstacles, outputs
from kernelkiln.library.codegen.signature import Argument, axes, call_arguments, passings
from kernelkiln.library.contents import LinkedFile, LinkRole
from kernelkiln.library.layout import Layout
from kernelkiln.model.items import Recipe
from kernelkiln.model.plan import Ready


class AxisRecord(msgspec.Struct):
    """Each value is a label and its word in an instance's name."""

    name: str
    values: list[tuple[Scalar, str]]
    in_product: int


class FamilyRecord(msgspec.Struct):
    """`arguments` are what Python passes, or None if it cannot.

    An operator allocates its `outputs`, and `obstacles` say why not its other written tensors. `backward` says what
    each parameter of its backward function gets.
    """

    params: list[str]
    arguments: list[str] | None
    axes: list[AxisRecord]
    product: bool
    singles: list[list[Scalar]]
    uint64: list[str] = []
    operator: list[Argument] | None = None
    outputs: list[Output] = []
    obstacles: list[str] = []
    backward: dict[str, str] | None = None


class GroupRecord(msgspec.Struct):
    """Instances that were compiled alike."""

    family: str
    targets: list[str]
    flags: list[str]
    instances: list[str]
    units: int = 0
    size_bytes: int = 0


class LibraryRecord(msgspec.Struct):
    """A module's `file` is its path in the Python tree. `arch` and `instances` are set for launchers."""

    file: str
    role: LinkRole
    arch: str
    instances: list[str]
    groups: list[GroupRecord]


class Record(msgspec.Struct):
    """One build. With `split`, each architecture's library is in a wheel of its own.

    The record of such a wheel has only that library, and names the others that it may need as `in_base_wheel`.

    `fetched` has the exact versions of the packages that kernelkiln fetched for it. Its operators are under
    `torch.ops.<namespace>`, or else under the library's name.
    """

    format: Literal[1]
    kernelkiln: str
    library: str
    cuda: str
    host_compiler: str
    profile: str
    torch: str | None
    targets: list[str]
    families: dict[str, FamilyRecord]
    libraries: list[LibraryRecord]
    split: bool = False
    fetched: list[str] = []
    namespace: str = ""
    in_base_wheel: list[str] = []

    @property
    def built_targets(self) -> set[str]:
        """Those that the libraries have code for. A family may have been given a suffix that `targets` lacks."""
        return {name for library in self.libraries for group in library.groups for name in group.targets}


def family_record(family: Family, backward: Backward | None) -> FamilyRecord:
    found = passings(family)
    return FamilyRecord(
        params=[param.declaration for param in family.params],
        arguments=None if found is None else [passing.param.name for passing in found if passing.kind != "stream"],
        axes=[
            AxisRecord(a.name, [(value.label, value.word) for value in a.values], a.in_product) for a in axes(family)
        ],
        product=family.space.product is not None,
        uint64=[passing.param.name for passing in found or () if passing.is_uint64],
        operator=call_arguments(family, family.operator) if family.operator else None,
        outputs=outputs(family.operator) if family.operator else [],
        obstacles=obstacles(family.operator) if family.operator else [],
        backward=dict(backward.takes) if backward else None,
        singles=[[value.label for value in point] for point in family.space.singles],
    )


def _portable(word: str, context: Context) -> str:
    """With a root's name for its folder, wherever that stands. The record is for people."""
    for name, folder in sorted(context.paths.roots.items(), key=lambda root: -len(root[1])):
        word = word.replace(folder, name)
    return word


def _library_record(context: Context, layout: Layout, library: LinkedFile, objects: Sequence[Ready]) -> LibraryRecord:
    groups: dict[Recipe, GroupRecord] = {}
    for ready in objects:
        recipe = ready.item.recipe
        if recipe not in groups:
            words = recipe.command[3 if recipe.command[1] == "-ccbin" else 1 :]
            build = f"-I{context.paths.argument('@build/include')}"
            flags = ["-I@build/include" if word == build else _portable(word, context) for word in words]
            groups[recipe] = GroupRecord(recipe.group, list(map(str, recipe.targets)), flags, [])
        groups[recipe].instances.append(ready.item.name)
        groups[recipe].units += 1
        groups[recipe].size_bytes += ready.stored.receipt.size_bytes
    file = library.path.relative_to(layout.python if library.role is LinkRole.MODULE else layout.lib).as_posix()
    names = [instance.name for instance in library.instances if not instance.source]
    return LibraryRecord(file, library.role, library.arch, names, list(groups.values()))


def make_record(context: Context, layout: Layout, libraries: Mapping[LinkedFile, Sequence[Ready]]) -> Record:
    used = [Path(context.toolkit.nvcc), *(library.path for library in context.cuda_libraries.values())]
    used += [context.cutlass.root] if context.cutlass else []
    return Record(
        format=1,
        kernelkiln=__version__,
        library=context.project.library,
        cuda=context.toolkit.nvcc_version,
        host_compiler=context.host.banner,
        fetched=sorted({name for path in used for name in context.compilers.locator.fetcher.packages_behind(path)}),
        profile=context.settings.profile,
        torch=context.torch.version if context.torch else None,
        targets=list(map(str, context.targets)),
        families={
            family.name: family_record(family, context.project.backwards.get(family.name))
            for family in context.project.families
            if len(family.space)
        },
        libraries=[_library_record(context, layout, library, objects) for library, objects in libraries.items()],
    )


def read_record(path: Path) -> Record:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Record)
    except FileNotFoundError:
        raise KilnError(
            f"there is no finished build here: {path} is missing. Run scons, or name one with build="
        ) from None
    except msgspec.DecodeError as error:
        raise KilnError(f"{path} is damaged, or from a newer kernelkiln ({error}); build again") from None
