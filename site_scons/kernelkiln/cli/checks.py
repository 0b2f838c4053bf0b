"""Commands that look into what was built."""

from __future__ import annotations

from dataclasses import asdict

from kernelkiln.base.quantities import count
from kernelkiln.cli.call import Call
from kernelkiln.package.contents import of_build
from kernelkiln.package.display import MAX_PROBLEMS_SHOWN, audit_text
from kernelkiln.package.inspector import Inspector
from kernelkiln.package.invoke import run_scons
from kernelkiln.package.verify import compare


def audit(call: Call) -> int:
    inspector = Inspector(call.settings, call.environ, call.console.say)
    paths = [call.cwd / operand for operand in call.operands] or [call.settings.build]
    audits = [inspector.audit(path, call.table.release) for path in paths]
    passed = not any(result.problems for result in audits)
    call.show({"passed": passed, "audits": list(map(asdict, audits))}, "\n\n".join(map(audit_text, audits)))
    return int(not passed)


def verify(call: Call) -> int:
    root, settings = call.project.root, call.settings
    # Under `auto`, objects left by the unfused build could be taken for the fused one.
    fused = str(settings.fuse) if isinstance(settings.fuse, int) and settings.fuse > 1 else "stable"
    builds = []
    for name, fuse in (("fused", fused), ("unfused", "off")):
        folder = settings.build / "verify" / name
        cache = {"cache": "off"} if fuse not in ("stable", "off") else {}
        run_scons(root, {**call.variables, **cache, "fuse": fuse, "build": str(folder)}, aside=True)
        builds.append(of_build(folder))
    result = compare(builds[0], builds[1], Inspector(settings, call.environ, call.console.say).tool)
    units = [sum(group.units for library in build.record.libraries for group in library.groups) for build in builds]
    verdict = count(len(result.differences), "difference") if result.differences else "the same"
    compared = f"{count(result.kernels, 'kernel')} and {count(result.symbols, 'exported symbol')}"
    lines = [
        *result.differences[:MAX_PROBLEMS_SHOWN],
        f"{verdict}: {compared}, in {count(units[0], 'unit')} against {units[1]}",
    ]
    call.show({**asdict(result), "fused_units": units[0], "unfused_units": units[1]}, "\n".join(lines))
    return int(bool(result.differences))
