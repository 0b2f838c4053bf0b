"""`kernelkiln init`. It overwrites nothing, and writes only once everything is worked out."""

from __future__ import annotations

from kernelkiln.adopt import starter
from kernelkiln.adopt.database import Database
from kernelkiln.adopt.families import all_targets, family_tables
from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import write_atomic
from kernelkiln.base.quantities import count, some
from kernelkiln.cli.call import Call
from kernelkiln.cuda import spelling
from kernelkiln.manifest.family import MANIFEST
from kernelkiln.manifest.project import PYPROJECT


def init(call: Call) -> int:
    root = call.cwd
    if call.root == root:
        raise KilnError(f"{PYPROJECT} already has [tool.kernelkiln]; edit it, or run init in another folder")
    files, left, kernels = dict(starter.COMMON_FILES), [], "kernels"
    targets = spelling.parse(call.settings.arch).targets if "arch" in call.variables and call.settings.arch else ()
    if call.operands:
        path = root / call.operands[0]
        database = Database(path / "compile_commands.json" if path.is_dir() else path, root)
        kernels = "kiln" if (root / kernels).exists() else kernels
        tables = family_tables(database.files, root, kernels)
        files |= {f"{kernels}/{name}/{MANIFEST}": starter.toml_text(table) for name, table in tables.items()}
        targets = targets or all_targets(database.files)
        left = [f"{remark}: {some(where)}" for remark, where in database.left.items()]
        paths = {
            path for compilation in database.files.values() for path in compilation.include if path.startswith("/")
        }
        left += [f"{path} is outside the tree, so other machines may lack it" for path in sorted(paths)]
        left.append(
            "link flags, which the database does not hold: add libraries to `link`, and drop files that have a main()"
        )
        summary = [f"{count(len(database.files), 'file')} in {count(len(tables), 'manifest')}"]
    else:
        files |= starter.FIRST_FAMILY
        summary = []

    kept = [name for name in files if (root / name).exists()]
    files = {name: text for name, text in files.items() if name not in kept}
    files[PYPROJECT] = starter.pyproject_text(root, list(map(str, targets)), kernels)
    for name, text in files.items():
        write_atomic(root / name, text)
    lines = [*(f"wrote {name}" for name in files), *(f"kept your {name}" for name in kept), *summary]
    lines += [f"not carried over: {text}" for text in left]
    lines.append(
        f"next: scons{'' if targets else ' arch=sm_90a'} -j auto" + ", then kernelkiln verify" * bool(call.operands)
    )
    call.show({"written": list(files), "kept": kept, "not_carried_over": left}, "\n".join(lines))
    return 0
