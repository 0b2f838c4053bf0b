"""The help text, the reference page and the JSON Schemas, all from the models."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import inspect

from kernelkiln.frontends.manifest import models
from kernelkiln.report.console import help_lines
from kernelkiln.settings import SCONS_VARIABLES

SCHEMAS = {"kernel": models.KernelTable, "project": models.ProjectTable}
_TABLES = (
    models.ProjectTable,
    models.Matrix,
    models.Release,
    models.Hub,
    models.KernelTable,
    models.Exclude,
    models.RuleTable,
    models.OperatorTable,
    models.Tensor,
)
_TARGETS = """\
Targets:
  (none)                 the libraries, the headers and the Python package
  FAMILY, INSTANCE       compile just these; add @sm_90a for one architecture
  static                 static libraries too
  wheel                  one wheel, in dist/
  compile_commands.json  for clangd
"""
_WORDS = {
    inspect.StrType: "string",
    inspect.LiteralType: "string",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.BoolType: "boolean",
    inspect.VarTupleType: "list",
    inspect.DictType: "table",
    inspect.StructType: "table",
}
Variables = Mapping[str, Mapping[str, Any]]


def scons_help() -> str:
    usage = "usage: scons [variable=value ...] [-j auto|N] [target ...]\n"
    return "\n".join(
        [usage, "Variables, also read from KERNELKILN_<NAME>:", *help_lines(SCONS_VARIABLES), "", _TARGETS]
    )


def schema(name: str) -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(SCHEMAS[name])}


def _rows(model: type[msgspec.Struct], variables: Variables) -> list[str]:
    rows, defaults = [], []
    for field in msgspec.structs.fields(model):
        info = inspect.type_info(field.type)
        assert isinstance(info, inspect.Metadata) and info.extra_json_schema
        kinds = info.type.types if isinstance(info.type, inspect.UnionType) else (info.type,)
        words = " or ".join(_WORDS[type(kind)] for kind in kinds if type(kind) in _WORDS)
        if model is models.ProjectTable and field.name in variables:
            defaults.append(f"`{field.name}`")
        else:
            rows.append(f"| `{field.encode_name}` | {words} | {info.extra_json_schema['description']} |")
    if defaults:
        rows.append(f"| {', '.join(defaults)} | | Defaults for the variables of those names. |")
    return rows


def _variable_row(name: str, variable: Mapping[str, Any]) -> str:
    meaning = variable["meaning"] + (f"<br>Under `run`: {variable['under_run']}" if variable["under_run"] else "")
    also = ", ".join(f"`{key}`" for key in variable["also"])
    return f"| `{name}` | {variable['only'] or 'both'} | {meaning} | {also} |"


def reference_page(variables: Variables) -> str:
    lines = [
        "# Reference",
        "",
        "Every variable, and every key of a manifest. `kernelkiln schema --markdown` writes this page.",
        "",
        "## Variables",
        "",
        "`scons` and `kernelkiln` take each variable as `name=value`, as `KERNELKILN_<NAME>` in the environment,",
        "or from a [settings file](settings.md). The second column says whether it is for `scons`, for",
        "`kernelkiln run`, or for both. `run` does not read `arch` from the variables in the last column.",
        "",
        "| variable | for | meaning | also read from |",
        "|---|---|---|---|",
        *(_variable_row(name, variable) for name, variable in variables.items()),
    ]
    for model in _TABLES:
        lines += ["", f"## {model.__doc__}", "", "| key | type | meaning |", "|---|---|---|", *_rows(model, variables)]
    return "\n".join(lines)
