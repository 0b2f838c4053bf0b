"""The source of `lib<library>.so`: tables made from the manifests, and the C that reads them."""

import math
from collections.abc import Sequence
from importlib import resources

from kernelkiln.compilers.nvcc.flags import least_driver
from kernelkiln.frontends.manifest.expand import instance_name
from kernelkiln.frontends.manifest.expressions import as_cxx
from kernelkiln.frontends.manifest.family import Family
from kernelkiln.frontends.manifest.instances import Expansion
from kernelkiln.library.codegen.headers import library_header, select_declaration
from kernelkiln.library.codegen.literals import VALUE_FIELD, c_array, c_string, label_texts
from kernelkiln.library.codegen.operators import call_functions, operator_tables
from kernelkiln.library.codegen.signature import Axis, axes, passings
from kernelkiln.model.arch import GPU_NUMBERS, Target, merge
from kernelkiln.model.version import Version

_C_FILES = ("devices.c", "dispatch.c", "operators.c", "ffi.h", "bindings.c", "operator_bindings.c")


def _static(name: str) -> str:
    return resources.files(__package__).joinpath("c").joinpath(name).read_text()


def _axis(axis: Axis) -> str:
    labels = c_array("const char* const", (c_string(as_cxx(value.label)) for value in axis.values))
    words = c_array("const char* const", (c_string(value.word) for value in axis.values))
    return f"{{{c_string(axis.name)}, {len(axis.values)}, {axis.in_product}, {labels}, {words}}}"


def _preference(target: Target) -> tuple[int, int]:
    return ("a", "f", "").index(target.suffix), -target.number


def _fits(target: Target, cuda: Version) -> str:
    """The `fits` of a `kiln_arch`."""
    return c_string("".join(str((None, "cubin", "ptx").index(target.fit(gpu, str(cuda)))) for gpu in GPU_NUMBERS))


class _Tables:
    def __init__(self, library: str, expansion: Expansion) -> None:
        self.library, self.expansion = library, expansion
        self.archs = merge(target for targets in expansion.launcher_targets.values() for target in targets)
        self.reasons = {"": 0}

    def use(self, family: Family, target: Target) -> str:
        why = {
            name: self.reasons.setdefault(skip.why or "excluded", len(self.reasons))
            for skip in self.expansion.skipped
            if (skip.family, skip.arch) == (family.name, target.name)
            for name in skip.names
        }
        points = (why.get(instance_name(family, point), 0) for point in family.space.points()) if why else ()
        arch = [arch.sm for arch in self.archs].index(target.sm)
        return f"{{{arch}, {c_array('const unsigned short', points)}}}"

    def advice(self, family: Family) -> str:
        built = ", ".join(map(str, self.expansion.launcher_targets[family.name])) or "no architecture"
        needs = f"; the family needs {' or '.join(need.sm for need in family.needs)}" if family.needs else ""
        return f"{family.name} was built for {built}{needs}. Use a build whose arch= has this GPU"

    def caller(self, family: Family) -> str:
        found = passings(family)
        if found is None:
            return ""
        values = ", ".join(f"({p.c_type})v[{index}].{VALUE_FIELD[p.kind]}" for index, p in enumerate(found))
        return (
            f"static int kiln_call_{family.name}(kiln_launcher launcher, const kiln_value* v) {{\n"
            f"  (void)v;\n  return (({self.library}_{family.name}_launcher)launcher)({values});\n}}\n"
        )

    def family(self, family: Family) -> str:
        space, own_axes, found = family.space, axes(family), passings(family)
        places = [{as_cxx(value.label): index for index, value in enumerate(axis.values)} for axis in own_axes]
        singles = (place[as_cxx(v.label)] for point in space.singles for place, v in zip(places, point, strict=True))
        targets = sorted(self.expansion.launcher_targets[family.name], key=_preference)
        params = []
        for p in found or ():
            low, high = p.bounds if p.kind == "integer" else (0, 0)
            names = f"{c_string(p.param.name)}, {c_string(p.param.base)}"
            params.append(f"{{{names}, KILN_{p.kind.upper()}, {p.code}, {p.bits}, {low + 1}LL - 1, {high}LL}}")
        product = 0 if space.product is None else math.prod(map(len, space.product))
        least = least_driver([*family.options.flags, *(flag for rule in family.rules for flag in rule.options.flags)])
        fields = [
            f"{c_string(family.name)}, {c_string(self.advice(family))}",
            f"{len(own_axes)}, {product}, {len(space.singles)}, {len(targets)}, {len(params)}, {least}",
            c_array("const kiln_axis", map(_axis, own_axes)),
            c_array("const int", singles),
            c_array("const kiln_use", (self.use(family, target) for target in targets)),
            c_array("const kiln_param", params),
            "NULL" if found is None else f"kiln_call_{family.name}",
            f"(unsigned char[{len(space)}]){{0}}",
        ]
        return "  {" + ",\n   ".join(fields) + "},\n"

    def selector(self, index: int, family: Family) -> str:
        before, labels = label_texts(axes(family))
        return (
            f"\nKILN_EXPORT {select_declaration(self.library, family)} {{\n{before}  kiln_launcher found;\n"
            f"  int status = kiln_select(&kiln_families[{index}], {c_array('const char* const', labels)}, &found);\n"
            f"  *launcher = ({self.library}_{family.name}_launcher)found;\n  return status;\n}}\n"
        )


def dispatcher_source(library: str, all_families: Sequence[Family], expansion: Expansion, cuda: Version) -> str:
    families = [family for family in all_families if len(family.space)]
    tables = _Tables(library, expansion)
    longest_name = max(
        (len(f.name) + sum(1 + max(len(v.word.encode()) for v in axis.values) for axis in axes(f)) for f in families),
        default=0,
    )
    macros = {
        "KILN(name)": f"{library}_##name",
        "KILN_STATUS(name)": f"{library.upper()}_##name",
        "KILN_LIBRARY": c_string(library),
        "KILN_BIND": f"__tvm_ffi_{library}_bind",
        "KILN_BIND_OPERATOR": f"__tvm_ffi_{library}_bind_operator",
        "KILN_CUDA": cuda.major * 1000 + cuda.parts[1] * 10,
        "KILN_LAST_GPU": GPU_NUMBERS[-1],
        "KILN_MAX_NAME": len(library) + longest_name + 2,
        "KILN_MAX_AXES": 1 + max((len(family.space.axes) for family in families), default=0),
        "KILN_MAX_PARAMS": 1 + max((len(family.params) for family in families), default=0),
    }
    rows = "".join(map(tables.family, families))
    archs = "".join(f"  {{{c_string(arch.name)}, {_fits(arch, cuda)}, 0, 0}},\n" for arch in tables.archs)
    return "\n".join(
        [
            _static("tables.h"),
            library_header(library, families),
            "".join(f"#define {name} {text}\n" for name, text in macros.items()),
            *map(tables.caller, families),
            f"static kiln_arch kiln_archs[] = {{\n{archs}  {{0}}}};\n",
            f"static const char* const kiln_reasons[] = {{{', '.join(map(c_string, tables.reasons))}}};\n",
            f"static const kiln_family kiln_families[] = {{\n{rows}  {{0}}}};\n",
            operator_tables(families),
            *map(_static, _C_FILES),
            *call_functions(library, families),
            *(tables.selector(index, family) for index, family in enumerate(families)),
        ]
    )
