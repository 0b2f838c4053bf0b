"""The dispatcher's tables for operators, and their C functions."""

from collections.abc import Sequence

from kernelkiln.frontends.manifest.expressions import as_cxx
from kernelkiln.frontends.manifest.family import Family
from kernelkiln.frontends.manifest.operator import Extent, Operand, Operator, element_of
from kernelkiln.library.codegen.headers import call_declaration
from kernelkiln.library.codegen.literals import VALUE_FIELD, c_array, c_string, label_texts
from kernelkiln.library.codegen.signature import axes


class _OperatorTables:
    def __init__(self, family: Family, operator: Operator) -> None:
        self.family, self.operator = family, operator
        self.params, self.axes = list(operator.param_roles), list(operator.axis_roles)
        self.places = {a.name: {as_cxx(value.label): n for n, value in enumerate(a.values)} for a in axes(family)}

    def extents(self, extents: Sequence[Extent]) -> str:
        def one(extent: Extent) -> str:
            param, axis = (n.index(extent.name) if extent.name in n else -1 for n in (self.params, self.axes))
            return f"{{{param}, {axis}, {extent.times}LL, {extent.over}LL, {extent.plus}LL}}"

        return c_array("const kiln_extent", map(one, extents))

    def operand(self, operand: Operand) -> str:
        type_axis = self.axes.index(operand.type_axis) if operand.type_axis else -1
        numbers = (self.params.index(operand.name), len(operand.shape), int(operand.optional), type_axis)
        extents = f"{self.extents(operand.shape)}, {self.extents(operand.strides)}"
        return f"{{{', '.join(map(str, (*numbers, *operand.element)))}, {c_string(operand.shown)}, {extents}}}"

    def meanings(self, axis: str) -> str:
        entries = []
        for value in self.family.space.values(axis):
            code, bits = element_of(value) or (-1, 0)
            entries.append(f"{{{value.label if type(value.label) is int else 0}LL, {code}, {bits}}}")
        return c_array("const kiln_meaning", entries)

    def rows(self) -> list[str]:
        rows = []
        for table in self.family.tables:
            for row in table.rows:
                values = (self.places[a][label] for a, label in zip(self.axes, row.labels(self.axes), strict=True))
                sizes = (f"{row.shape.get(name, 0)}LL" for name in self.params)
                arrays = f"{c_array('const int', values)}, {c_array('const int64_t', sizes)}"
                rows.append(f"{{{c_string(table.gpu)}, {table.capability}, {arrays}}}")
        return rows

    def entry(self, index: int) -> str:
        operator, rows = self.operator, self.rows()
        defaults = (self.places[axis].get(as_cxx(operator.defaults.get(axis)), 0) for axis in self.axes)
        roles = (operator.param_roles.values(), operator.axis_roles.values())
        fields = [
            f"&kiln_families[{index}], {len(operator.operands)}, {len(rows)}",
            *(c_string("".join(role.value for role in each)) for each in roles),
            c_array("const int", defaults),
            c_array("const kiln_meaning* const", map(self.meanings, self.axes)),
            c_array("const kiln_operand", map(self.operand, operator.operands)),
            c_array("const kiln_row", rows),
        ]
        return "  {" + ",\n   ".join(fields) + "},\n"


def operator_tables(families: Sequence[Family]) -> str:
    entries = (_OperatorTables(f, f.operator).entry(index) for index, f in enumerate(families) if f.operator)
    return f"static const kiln_operator kiln_operators[] = {{\n{''.join(entries)}  {{0}}}};\n"


def _call_function(library: str, index: int, family: Family, operator: Operator) -> str:
    before, labels = label_texts([axis for axis in axes(family) if axis.name in operator.fixed])
    values = []
    for passing in operator.passings:
        field = VALUE_FIELD[passing.kind]
        cast = "(void*)" if field == "pointer" else ""
        values.append(f"{{.{field} = {cast}{passing.param.name}}}")
    arguments = f"{c_array('const char* const', labels)}, {c_array('const kiln_value', values)}"
    return (
        f"\nKILN_EXPORT {call_declaration(library, family, operator)} {{\n{before}"
        f"  return kiln_operate_by_labels(&kiln_operators[{index}], {arguments});\n}}\n"
    )


def call_functions(library: str, families: Sequence[Family]) -> list[str]:
    operators = [(family, family.operator) for family in families if family.operator]
    return [_call_function(library, index, *pair) for index, pair in enumerate(operators)]
