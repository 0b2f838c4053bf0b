"""The PTX in an object's uncompressed fatbin, in a form that does not depend on the order or numbering of its parts."""

import re
from pathlib import Path

_MODULE = re.compile(r"\.version \d+\.\d+\s+\.target (\w+)[^\0]*")
_LITERAL = re.compile(r"(?<![\w$])(?:\$str(?:\$\d+)?|__unnamed_\d+|\w+\$\d+)(?![\w$])")
_COUNTED = re.compile(r"(?:\$L__BB|\$L__func_end|\$L__tmp|__local_depot|prototype_)\d+")
_NAME = re.compile(r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)")
_SHARED = re.compile(r"^\s*(?:\.\w+ )*\.shared \.align.*;", re.MULTILINE)
_MODULE_ID = r"_[0-9a-f]{8}_\d+_\w+?_cu_"


def without_module_id(text, path):
    """That of the object at this path. Names spell their lengths, so those go too."""
    found = re.search(
        rf"(\d+)(_INTERNAL|_GLOBAL__N_|_)({_MODULE_ID})", data := Path(path).read_bytes().decode("latin-1")
    )
    if not found:
        return text
    length = int(found[1][-2:]) - len(found[2].removesuffix("_") if found[2] == "_" else found[2])
    return re.sub(
        r"\d+(?=_INTERNAL|_GLOBAL__N_|__device_stub|_ID)", "", text.replace(data[found.start(3) :][:length], "ID")
    )


def _outer_statements(text):
    depth, start = 0, 0
    for sign in re.finditer(r"[{};]", text):
        depth += {"{": 1, "}": -1, ";": 0}[sign[0]]
        if not depth and not (sign[0] == "}" and text[sign.end() :][:1] == ";"):
            yield text[start : sign.end()].strip()
            start = sign.end()


def _lines_alone(code):
    """cicc tells fewer statements of one line apart if the kernel's head is on that line too."""
    last, kept = "", []
    for line in re.sub(r"((?:\.loc|inlined_at) \S+ \d+) \d+", r"\1", code).splitlines():
        kept += [line] if line != last else []
        last = line if ".loc " in line else "" if ".entry" in line or ".func" in line else last
    return "\n".join(kept)


def _with_real_places(text, path):
    files = dict(re.findall(r'\.file\s+(\d+) "([^"]*)"', text))
    code, _, section = text.partition(".section")
    labels = dict(re.findall(r"(\$L__info_string\d+):([^$}]*)", section))
    code = re.sub(r"(\.loc|inlined_at)\s+(\d+)", lambda found: f"{found[1]} {Path(files[found[2]]).name}", code)
    names = {label: bytes(map(int, re.findall(r"\b\d+", data))).decode().strip("\0") for label, data in labels.items()}
    code = _lines_alone(code)
    code = re.sub(r"\.file.*", "", re.sub(r"\$L__info_string\d+", lambda found: names[found[0]], code))
    return without_module_id(code, path)


def _canonical(statement):
    numbers = {}
    counted = _COUNTED.sub(lambda found: f"#{numbers.setdefault(found[0], len(numbers))}", statement)
    return " ".join(counted.split())


def _parts(text, path):
    """A function's shared memory is declared inside a kernel if no other kernel of the module uses it."""
    text = _with_real_places(re.sub(r"//.*", "", text), path).partition(".address_size 64")[2]
    # Dynamic shared memory that is declared with both linkages gets a second name for the same address.
    for name in re.findall(r"\.extern \.shared .* (\w+\$\d+)\[", text):
        text = text.replace(name, name.partition("$")[0])
    parts = {"shared memory": sorted({_canonical(found) for found in _SHARED.findall(text)})}
    statements, contents = list(_outer_statements(_SHARED.sub("", text))), {}
    for statement in statements:
        statement = _LITERAL.sub(lambda found: contents.get(found[0], found[0]), statement)
        if function := _NAME.search(statement):
            if statement.endswith("}"):
                parts[function[1]] = _canonical(statement)
        elif literal := _LITERAL.search(statement):
            contents[literal[0]] = "".join(statement.replace(literal[0], "").split())
        else:
            variable = _canonical(statement)
            assert variable not in parts, f"it has {variable} twice"
            parts[variable] = "a variable"
    return parts


def embedded_ptx(path):
    """Each function and variable, by its architecture and name."""
    modules = _MODULE.finditer(Path(path).read_bytes().decode("latin-1"))
    return {(module[1], name): part for module in modules for name, part in _parts(module[0], path).items()}
