"""`dist/hub`: the variants and the card, as a repository on the hub holds them."""

import itertools
import json
import shutil
from pathlib import Path

from kernelkiln.base.files import write_atomic
from kernelkiln.frontends.manifest.outputs import outputs, returning_arguments
from kernelkiln.frontends.manifest.project import Project
from kernelkiln.library.codegen.python import python_name
from kernelkiln.library.products import MARK, is_marked
from kernelkiln.release.hub.licenses import card_fields
from kernelkiln.release.hub.naming import Identity
from kernelkiln.release.hub.variant import METADATA

FOLDER, BUILDS, CARD = "hub", "build", "README.md"


def _usage(project: Project) -> list[str]:
    lines = []
    for family in project.families:
        name = f"kernel.{python_name(family.name)}"
        if family.operator:
            results = [output.name for output in outputs(family.operator)]
            by_position = [operand.name for operand in family.operator.operands if not operand.optional]
            given = returning_arguments(family.operator)
            first = list(itertools.takewhile(by_position.__contains__, given))
            call = f"{name}({', '.join([*first, *(f'{each}=...' for each in given[len(first) :])])})"
            remark = "  # has a gradient" if family.name in project.backwards else ""
            lines.append(f"{', '.join(results)} = {call}{remark}" if results else call)
        elif len(family.space):
            lines.append(f"{name}.select({', '.join(f'{axis}=...' for axis in family.space.axes)})")
    return lines


def card_text(project: Project, identity: Identity) -> str:
    """The repository's front page."""
    licence = (f"{key}: {json.dumps(text)}" for key, text in card_fields(identity.license).items())
    lines = [
        *("---", "library_name: kernels", *licence, "---"),
        f"<!-- {MARK.decode()}. Remove this line to keep your own changes. -->",
        *("", f"# {identity.name}", "", "```python", "from kernels import get_kernel", ""),
        f'kernel = get_kernel("OWNER/{identity.name}", version={identity.version}, trust_remote_code=True)',
        *_usage(project),
        "```",
    ]
    return "\n".join(lines) + "\n"


def deliver(staged: Path, repository: Path, card: str, identity: Identity) -> list[Path]:
    """Move the variants in. The folder may be a clone, and hold variants that other machines have made.

    Those of another version go, since the loader would hand them to users who asked for this one.
    """
    for metadata in (repository / BUILDS).glob(f"*/{METADATA}"):
        try:
            is_outdated = json.loads(metadata.read_bytes())["version"] != identity.version
        except (ValueError, KeyError, TypeError):
            continue
        if is_outdated:
            shutil.rmtree(metadata.parent)
    (repository / BUILDS).mkdir(parents=True, exist_ok=True)
    delivered = []
    for variant in sorted((staged / BUILDS).iterdir()):
        if (place := repository / BUILDS / variant.name).exists():
            shutil.rmtree(place)
        delivered.append(Path(shutil.move(variant, place)))
    if not (repository / CARD).exists() or is_marked(repository / CARD):
        write_atomic(repository / CARD, card)
    return delivered
