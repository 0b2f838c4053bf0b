"""Reading a TOML file that a person has written."""

import re
import sys
from pathlib import Path
from typing import Any

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import read_text
from kernelkiln.base.quantities import MIB

MAX_TOML_BYTES = 4 * MIB


def read_toml(path: Path, shown: str) -> dict[str, Any]:
    """Errors call the file `shown`."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = read_text(path, MAX_TOML_BYTES)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Quoted, the line shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        quoted = f": {line[:100]!r}" if line else ""
        raise KilnError(f"{shown}: not valid TOML: {error}{quoted}") from None
