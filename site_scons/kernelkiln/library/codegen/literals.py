"""Values as C text."""

import re
from collections.abc import Iterable, Sequence

from kernelkiln.library.codegen.signature import Axis

VALUE_FIELD = {"pointer": "pointer", "stream": "pointer", "integer": "integer", "real": "real"}


def c_string(text: str) -> str:
    """Everything but plain characters is escaped, so no text can end the literal or form a trigraph."""
    plain = re.sub(rb"[^\w .,:;()'=<>+`-]", lambda match: b"\\%03o" % match[0][0], text.encode(errors="replace"))
    return f'"{plain.decode()}"'


def c_array(kind: str, items: Iterable[object]) -> str:
    """C has no empty array."""
    return f"({kind}[]){{{text}}}" if (text := ", ".join(map(str, items))) else "NULL"


def label_texts(axes: Sequence[Axis]) -> tuple[str, list[str]]:
    """For a function with a parameter for each axis: some statements, and then expressions for the labels' texts."""
    statements, labels = "", []
    for axis in axes:
        value, text = f"axis_{axis.name}", f"kiln_text_{axis.name}"
        if axis.c_type == "long long":
            statements += f'  char {text}[24];\n  snprintf({text}, 24, "%lld", {value});\n'
        labels.append({"long long": text, "bool": f'{value} ? "true" : "false"'}.get(axis.c_type, value))
    return statements, labels
