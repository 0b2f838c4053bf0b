"""The keys of `[tool.kernelkiln]` and `kernel.toml`. The checks, the JSON Schema and the reference come from here."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Scalar = str | int | float | bool
Words = tuple[str, ...]
Defines = dict[str, Scalar]


def for_json(value: Scalar) -> Scalar:
    """Records and results are JSON, which has no infinity and no NaN. Those become their text."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _doc(text: str) -> Meta:
    return Meta(description=text)


class Table(Struct, frozen=True, kw_only=True, rename="kebab", forbid_unknown_fields=True):
    pass


class Matrix(Table, frozen=True):
    """`[tool.kernelkiln.matrix]`"""

    cuda: Annotated[Words, _doc("Toolkit versions for the nox sessions. Default: the one that `scons` picks.")] = ()
    targets: Annotated[dict[str, Words], _doc("Named lists of architectures. `arch=NAME` accepts each name.")] = {}
    tests: Annotated[Words, _doc("Arguments that `test-<group>` gives pytest.")] = ()


class Hub(Table, frozen=True):
    """`[tool.kernelkiln.release.hub]`"""

    version: Annotated[int, _doc("The number that users give `get_kernel`. Raise it when the interface changes.")] = 1
    name: Annotated[str, _doc("The kernel's name. Default: `library`, in lower case and with dashes.")] = ""
    license: Annotated[str, _doc("A licence's identifier. Default: that of `[project]`.")] = ""
    upstream: Annotated[str, _doc("The git URL of the sources.")] = ""


class Release(Table, frozen=True):
    """`[tool.kernelkiln.release]`"""

    max_size: Annotated[str, _doc("The audit fails for a wheel that is larger.")] = "100M"
    split: Annotated[bool, _doc("Make one wheel for each architecture, beside a small base wheel.")] = False
    cuda_in: Annotated[
        Literal["version", "name"],
        _doc("`version` gives `mylib 1.0+cu130`. `name` gives `mylib-cu13 1.0`, which PyPI accepts."),
    ] = "version"
    manylinux: Annotated[bool, _doc("Give a manylinux tag to the wheels of `python -m build` and pip too.")] = False
    allow_empty: Annotated[Words, _doc("Globs of mangled kernel names that are meant to do nothing.")] = ()
    external: Annotated[Words, _doc("Globs of shared libraries that users install themselves.")] = ()
    hub: Annotated[Hub | None, _doc("Also write `dist/hub`, which the `kernels` package loads. See below.")] = None


class FlagsTable(Table, frozen=True):
    flags: Annotated[Words, _doc("nvcc flags, one word each. A `.cpp` file gets those that apply to it.")] = ()
    defines: Annotated[Defines, _doc("Macros. `true` and `false` become 1 and 0.")] = {}


class Shared(FlagsTable, frozen=True):
    include: Annotated[Words, _doc("Include folders, from this file's folder. `@cutlass/` is CUTLASS's root.")] = ()
    link: Annotated[Words, _doc("Libraries (`cublas`), files or linker flags.")] = ()
    torch: Annotated[bool, _doc("Compile and link against the installed PyTorch.")] = False


class ProjectTable(Shared, frozen=True):
    """`[tool.kernelkiln]`"""

    library: Annotated[str, _doc("Name of the library and of its Python package. Default: the project's name.")] = ""
    version: Annotated[str, _doc("The version of wheels, where pyproject.toml has no `[project]`.")] = ""
    kernels: Annotated[str, _doc("The folder that holds a folder for each family.")] = "kernels"
    cutlass: Annotated[
        str, _doc("A CUTLASS version or `git+URL@COMMIT` to fetch, or a folder. `CUTLASS_DIR` overrides it.")
    ] = ""
    arch: Annotated[str | Words | None, _doc("Default for the variable.")] = None
    cuda: Annotated[str | None, _doc("Default for the variable.")] = None
    memory: Annotated[str | None, _doc("Default for the variable.")] = None
    jobs: Annotated[int | str | None, _doc("Default for the variable.")] = None
    fuse: Annotated[int | str | bool | None, _doc("Default for the variable.")] = None
    build: Annotated[str | None, _doc("Default for the variable.")] = None
    cache: Annotated[str | None, _doc("Default for the variable.")] = None
    launcher: Annotated[str | None, _doc("Default for the variable.")] = None
    executor: Annotated[str | None, _doc("Default for the variable.")] = None
    partition: Annotated[str | None, _doc("Default for the variable.")] = None
    account: Annotated[str | None, _doc("Default for the variable.")] = None
    slots: Annotated[int | None, _doc("Default for the variable.")] = None
    matrix: Annotated[Matrix, _doc("See below.")] = Matrix()
    release: Annotated[Release, _doc("See below.")] = Release()
    run: Annotated[dict[str, Any], _doc("Defaults for the variables of `kernelkiln run`.")] = {}


class Exclude(Table, frozen=True):
    """`[[exclude]]`"""

    when: Annotated[str, _doc("Expression that picks the instances or files to drop.")]
    why: Annotated[str, _doc("The reason that the plan and the dispatcher give.")] = "excluded by its manifest"


class RuleTable(FlagsTable, frozen=True):
    """`[[rule]]`"""

    when: Annotated[str, _doc("Expression that picks instances or files. Default: all.")] = "true"
    files: Annotated[Words, _doc("Globs that pick `sources`, by name or by path from the project's root.")] = ()
    min_cuda: Annotated[str, _doc("Oldest toolkit for what is picked.")] = ""
    call: Annotated[str, _doc("Replaces the family's `call`.")] = ""
    let: Annotated[dict[str, Scalar], _doc("More variables for `call` and `template`.")] = {}
    arch: Annotated[str | Words, _doc("With `files`: replaces the family's needs for them.")] = ()
    fuse: Annotated[bool | None, _doc("Replaces the family's `fuse`.")] = None


class Tensor(Table, frozen=True):
    """`[operator.tensors]`"""

    shape: Annotated[
        tuple[str | int, ...], _doc("Each length: a number, an integer parameter or axis, or `2*n`, `n/2`, `n+1`.")
    ]
    strides: Annotated[
        tuple[str | int, ...] | None, _doc("Each stride, in elements, written like a length. Default: contiguous.")
    ] = None
    dtype: Annotated[str, _doc("The axis that its elements decide, or a type. Default: the pointer's type.")] = ""
    written: Annotated[bool, _doc("The launcher writes it.")] = False
    optional: Annotated[bool, _doc("It may be `None`.")] = False
    read: Annotated[bool, _doc("With `written`: the launcher also reads it, so callers always pass it.")] = False
    zeroed: Annotated[bool, _doc("With `written`: a call that allocates it fills it with zeros first.")] = False


class OperatorTable(Table, frozen=True):
    """`[operator]`"""

    tensors: Annotated[dict[str, Tensor], _doc("A table for each pointer parameter. See below.")] = {}
    tune: Annotated[Words, _doc("The axes that change only the speed.")] = ()
    defaults: Annotated[
        dict[str, Scalar], _doc("Values of the tuned axes where there is no table, and of arguments that are left out.")
    ] = {}
    shapes: Annotated[str, _doc("The file that `kernelkiln tune` reads when it is given none.")] = ""
    reference: Annotated[str, _doc("A Python file whose `reference` gives right results, and `inputs` valid ones.")] = (
        ""
    )
    max_error: Annotated[
        float | None, _doc("How far a result may be off, as a share of the largest element. Default: by its type.")
    ] = None
    backward: Annotated[
        str | dict[str, str] | None,
        _doc("A Python file whose `backward` gives the gradients, or a table from inputs to calls of operators."),
    ] = None


class KernelTable(Shared, frozen=True):
    """`kernel.toml`"""

    arch: Annotated[str | Words, _doc("What the code needs, as alternatives. Default: any architecture.")] = ()
    min_cuda: Annotated[str, _doc("Oldest toolkit that can compile the family.")] = ""
    headers: Annotated[Words, _doc("Included once at the top of each unit.")] = ()
    params: Annotated[Words, _doc("C parameters of the launcher, which returns `int`: 0 for success.")] = ()
    call: Annotated[str, _doc("Jinja template that names the C++ function of one instance.")] = ""
    template: Annotated[str, _doc("Jinja file with more code, rendered into each instance's own namespace.")] = ""
    axes: Annotated[
        dict[str, tuple[Scalar, ...] | dict[str, Scalar]],
        _doc("For each axis a list of values, or a table from label to C++ text. Instances are their product."),
    ] = {}
    instance: Annotated[
        tuple[dict[str, Scalar | dict[str, Scalar]], ...],
        _doc('Single points, added to the product. Each gives every axis a value, a label or `{ label = "C++" }`.'),
    ] = ()
    precompile: Annotated[
        str | Words | None, _doc("Expression or globs: the instances built by default. The rest compile on demand.")
    ] = None
    exclude: Annotated[tuple[Exclude, ...], _doc("See below.")] = ()
    rule: Annotated[tuple[RuleTable, ...], _doc("See below. Rules apply in order.")] = ()
    operator: Annotated[OperatorTable | None, _doc("Describes the family as an operator. See below.")] = None
    fuse: Annotated[
        bool | int | str | None,
        _doc("`true`, `false` or the most instances in a unit. Default: `true` for axes, `false` for `sources`."),
    ] = None
    memory: Annotated[str, _doc("A first guess at one instance's peak memory, until one is measured.")] = ""
    sources: Annotated[Words, _doc("Globs of existing `.cu`, `.cpp`, `.cc`, `.cxx` and `.c` files.")] = ()
    rdc: Annotated[bool, _doc("Compile relocatable device code, and link it.")] = False
    shared_library: Annotated[
        str, _doc("Link `sources` into `lib<name>.so` instead of the dispatcher. Other families name it in `link`.")
    ] = ""
    module: Annotated[str, _doc("Link `sources` into this Python extension module, such as `mylib._C`.")] = ""
