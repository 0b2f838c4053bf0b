"""How each cell of the matrix ended, for people and for CI services."""

import enum
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from kernelkiln.base.files import write_atomic


class Verdict(enum.Enum):
    """How a cell of the matrix ended."""

    PASSED = "passed"
    FAILED = "failed"
    COMPILED_ONLY = "compiled only"
    IMPOSSIBLE = "impossible"


@dataclass(frozen=True)
class Result:
    """One cell of the matrix, and how it ended."""

    session: str
    cuda: str
    group: str
    verdict: Verdict
    detail: str
    seconds: float


def tests_passed(junit: Path) -> int:
    cases = ElementTree.parse(junit).iter("testcase") if junit.exists() else ()
    return sum(not any(child.tag in ("skipped", "failure", "error") for child in case) for case in cases)


def save_results(results: Sequence[Result], folder: Path) -> None:
    rows = [{**vars(result), "verdict": result.verdict.value} for result in results]
    write_atomic(folder / "results.json", json.dumps({"format": 1, "cells": rows}, indent=1) + "\n")
    tags = {Verdict.FAILED: "failure", Verdict.COMPILED_ONLY: "skipped", Verdict.IMPOSSIBLE: "skipped"}
    kinds = [tags.get(result.verdict) for result in results]
    counts = {"tests": len(results), "failures": kinds.count("failure"), "skipped": kinds.count("skipped")}
    suite = ElementTree.Element("testsuite", {name: str(number) for name, number in counts.items()}, name="kernelkiln")
    for result, kind in zip(results, kinds, strict=True):
        case = ElementTree.SubElement(
            suite, "testcase", classname=result.group, name=result.session, time=str(result.seconds)
        )
        if kind:
            ElementTree.SubElement(case, kind, message=f"{result.verdict.value}: {result.detail}")
    write_atomic(folder / "junit.xml", ElementTree.tostring(suite, encoding="utf-8", xml_declaration=True))
