"""TOML into models, with every mistake reported instead of only the first."""

import re
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from kernelkiln.base.errors import Problems, suggest
from kernelkiln.base.quantities import MIB

MAX_MANIFEST_BYTES = 4 * MIB
Model = TypeVar("Model", bound=msgspec.Struct)
_TOML_WORDS = {"str": "a string", "int": "an integer", "float": "a float", "bool": "a boolean", "array": "a list"}


def _in_toml_words(message: str) -> str:
    def translate(match: re.Match[str]) -> str:
        kinds = [kind for kind in match[1].split(" | ") if kind != "null"]
        return " or ".join(_TOML_WORDS.get(kind, "a table" if kind == "object" else kind) for kind in kinds)

    text = re.sub(r"`([a-z |]+)`", translate, message.partition(" - at ")[0]).replace("Expected", "expected")
    return text + ("; put it in quotes" if re.match("expected a string.*, got (a float|an integer)", text) else "")


def _nested_model(annotation: Any) -> tuple[Any, bool]:
    """The model inside a field, if any, and whether the field is a list of it."""
    info = inspect.type_info(annotation)
    info = info.type if isinstance(info, inspect.Metadata) else info
    if isinstance(info, inspect.UnionType) and info.includes_none and len(info.types) == 2:
        info = info.types[0]
    many = isinstance(info, inspect.VarTupleType)
    inner = info.item_type if isinstance(info, inspect.VarTupleType) else info
    return (inner.cls if isinstance(inner, inspect.StructType) else None), many


def _check_value(value: Any, annotation: Any, file: str, key: str, problems: Problems) -> Any:
    """The converted value, or None after reporting what is wrong with it."""
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        message = str(error)
    model, many = _nested_model(annotation)
    if model and not many and isinstance(value, dict):
        return check(value, model, file, problems, f"{key}.")
    if model and many and isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return tuple(filter(None, (check(v, model, file, problems, f"{key}[{i}].") for i, v in enumerate(value))))
    if model and many:
        problems.add(f"{file}: {key}", f"expected a list of tables; start each with [[{key}]]")
    elif " - at " in message and isinstance(value, dict | list) and len(value) > 1:
        # Trying the entries one at a time finds every bad one, and its name.
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            alone, path = ({name: item}, f".{name}") if isinstance(value, dict) else ([item], f"[{name}]")
            try:
                msgspec.convert(alone, annotation)
            except msgspec.ValidationError as error:
                problems.add(f"{file}: {key}{path}", _in_toml_words(str(error)))
    else:
        inner = f".{next(iter(value))}" if " - at " in message and isinstance(value, dict) else ""
        problems.add(f"{file}: {key}{inner}", _in_toml_words(message))
    return None


def check(data: dict[str, Any], model: type[Model], file: str, problems: Problems, prefix: str = "") -> Model | None:
    """The model with every sound key, so that later checks can go on. None if a required key is missing."""
    try:
        return msgspec.convert(data, model)
    except msgspec.ValidationError:
        fields = {field.encode_name: field for field in msgspec.structs.fields(model)}
    values = {}
    for key, value in data.items():
        if key not in fields:
            problems.add(f"{file}: {prefix}{key}", "unknown key" + suggest(key, fields))
        elif (converted := _check_value(value, fields[key].type, file, prefix + key, problems)) is not None:
            values[fields[key].name] = converted
    missing = [key for key, field in fields.items() if field.required and field.name not in values]
    for key in missing:
        if key not in data:
            problems.add(f"{file}: {prefix}{key}", "this key is required")
    return None if missing else model(**values)
