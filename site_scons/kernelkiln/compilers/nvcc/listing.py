"""The steps that `nvcc --dryrun` lists, as argument lists."""

import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernelkiln.model.task import Files

AskNvcc = Callable[[Sequence[str]], str]
"""Runs a command, and returns what it printed. Raises `StepFailed`."""

NVCC_WARNING = re.compile(r"^nvcc warning.*\n", re.MULTILINE)
_PIECE = re.compile(r""" "((?:\\.|[^"\\])*)" | '([^']*)' | ([^\s"']+) | (\s+) | (["']) """, re.VERBOSE)
_IN_QUOTES = re.compile(r'\\([\\"$`])|\$(\w+)|([$`])')
_SHELL_SYNTAX = re.compile(r"[\\'$`|&;<>(){}*?~]")


class UnknownListing(Exception):
    """The listing holds something that only nvcc's own shell can be trusted with."""


class Step(NamedTuple):
    """One command of the listing."""

    command: list[str]

    @property
    def program(self) -> str:
        return os.path.basename(self.command[0])

    @property
    def is_check(self) -> bool:
        """ptxas also reads PTX that is only embedded, and then writes nothing."""
        return self.program == "ptxas" and "-o" not in self.command

    @property
    def output(self) -> str:
        """The file that it writes. A check has a name instead, for later steps to wait on."""
        if self.is_check:
            return " ".join(self.command)
        return self.value_of("--gen_c_file_name" if self.program == "cudafe++" else "-o")

    @property
    def text(self) -> str:
        """The preprocessed file that a front end reads."""
        return next(word for word in reversed(self.command) if word.endswith(".ii"))

    @property
    def stub(self) -> str:
        return self.value_of("--stub_file_name")

    @property
    def files(self) -> Files:
        """Those of a front end. cudafe++ only names the stub, which cicc writes."""
        inputs = self._values_of("--module_id_file_name")
        if self.program == "cudafe++":
            return Files(self.text, [self.output], inputs)
        waste = self._values_of("--gen_c_file_name", "--gen_device_file_name")
        return Files(self.text, self._values_of("-o", "--stub_file_name", "-olto"), inputs, waste)

    @property
    def arch(self) -> str:
        """The architecture of a cicc or a ptxas, named as a real one."""
        found = re.search(r"(?:^| )-arch[= ](?:sm|compute)_(\w+)", " ".join(self.command))
        return f"sm_{found[1]}" if found else ""

    def value_of(self, flag: str) -> str:
        if flag not in self.command[:-1]:
            raise UnknownListing(" ".join(self.command))
        return self.command[self.command.index(flag) + 1]

    def _values_of(self, *flags: str) -> list[str]:
        return [self.value_of(flag) for flag in flags if flag in self.command]

    def replacing(self, old: str, new: str) -> "Step":
        return Step([word.replace(old, new) for word in self.command])


class Listing(NamedTuple):
    """What nvcc would run, and the `warnings` that it would print itself.

    The host's pass is the first of the `preprocessors`. The host's front end and the chains in `devices`, one for each
    virtual architecture, do not depend on each other. `joins` put their results into a fatbin, for the host compiler.
    """

    environ: dict[str, str]
    warnings: str
    preprocessors: list[Step]
    host_front_end: Step
    devices: list[list[Step]]
    joins: list[Step]
    host_compile: Step

    @property
    def front_ends(self) -> list[Step]:
        return [self.host_front_end, *(chain[0] for chain in self.devices)]

    def arch_of(self, preprocessor: Step) -> str:
        """Empty for the host's pass."""
        return next((step.arch for step in self.front_ends if preprocessor.output in step.command), "")

    def replacing(self, old: str, new: str) -> "Listing":
        def changed(steps: Sequence[Step]) -> list[Step]:
            return [step.replacing(old, new) for step in steps]

        return self._replace(
            preprocessors=changed(self.preprocessors),
            host_front_end=self.host_front_end.replacing(old, new),
            devices=list(map(changed, self.devices)),
            joins=changed(self.joins),
            host_compile=self.host_compile.replacing(old, new),
        )


def split_words(line: str, variables: dict[str, str]) -> list[str]:
    def expand(match: re.Match[str]) -> str:
        if match[3] or (match[2] and match[2] not in variables):
            raise UnknownListing(line)
        return match[1] or variables[match[2]]

    words: list[str] = []
    joined = False
    for piece in _PIECE.finditer(line):
        quoted, literal, bare, space, stray_quote = piece.groups()
        if stray_quote or (bare and _SHELL_SYNTAX.search(bare)):
            raise UnknownListing(line)
        if not space:
            text = bare or literal or _IN_QUOTES.sub(expand, quoted or "")
            words.append(words.pop() + text if joined else text)
        joined = not space
    return words


def _device_chains(preprocessors: list[Step], others: list[Step]) -> tuple[list[list[Step]], list[Step]]:
    """Each cicc with the ptxas runs that read its PTX, and the steps that follow them all."""
    devices: list[list[Step]] = []
    joins: list[Step] = []
    for step in others:
        chain = next((chain for chain in devices if chain[0].output in step.command), None)
        if step.program == "cicc" and not joins and any(p.output in step.command for p in preprocessors):
            step.value_of("--stub_file_name")
            step.value_of("-o")
            devices.append([step])
        elif step.program == "ptxas" and not joins and chain:
            chain.append(step)
        else:
            joins.append(step)
    return devices, joins


def parse_listing(listing: str) -> Listing:
    variables: dict[str, str] = {}
    steps = []
    for line in listing.splitlines():
        if assignment := re.fullmatch(r"#\$ (\w+)=(.*)", line):
            variables[assignment[1]] = assignment[2].strip()
        elif line.startswith("#$ ") and not line.startswith("#$ rm "):
            steps.append(Step(split_words(line[3:], variables)))
    preprocessors = [step for step in steps if "-E" in step.command and step.command[-2:-1] == ["-o"]]
    preprocessors.sort(key=lambda step: not step.output.endswith(".cpp4.ii"))
    front_ends = [step for step in steps if step.program == "cudafe++"]
    if not preprocessors or len(front_ends) != 1 or "-c" not in steps[-1].command:
        raise UnknownListing(listing)
    for flag in ("--module_id_file_name", "--gen_c_file_name", "--stub_file_name", "--orig_src_file_name"):
        front_ends[0].value_of(flag)
    devices, joins = _device_chains(preprocessors, [s for s in steps[:-1] if s not in (*preprocessors, *front_ends)])
    if front_ends[0].command[-1] != preprocessors[0].output or not devices:
        raise UnknownListing(listing)
    warnings = "".join(NVCC_WARNING.findall(listing))
    return Listing(variables, warnings, preprocessors, front_ends[0], devices, joins, steps[-1])


def ask_for_listing(command: Sequence[str], folder: str, run: AskNvcc) -> Listing | None:
    """What nvcc would run, with its files in `folder`. None if only nvcc can be trusted with it."""
    try:
        listing = parse_listing(run([*command, "--dryrun", "--keep", "--keep-dir", folder]))
    except UnknownListing:
        return None
    # nvcc derives a module id from the source's absolute path, in the host front end, and the device passes wait for
    # it. Given our own, no pass waits for another, and the object is the same from any folder.
    for step in listing.front_ends:
        if "--gen_module_id_file" in step.command:
            step.command.remove("--gen_module_id_file")
        if "--orig_src_path_name" in step.command:
            step.command[step.command.index("--orig_src_path_name") + 1] = step.value_of("--orig_src_file_name")
    return listing
