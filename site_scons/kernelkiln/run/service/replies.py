"""What a waiting compiler is told to write and to print, in place of compiling."""

import os

from kernelkiln.base.files import PARTIAL_SUFFIX
from kernelkiln.compilers.arguments import words_of
from kernelkiln.compilers.nvcc.depfile import host_rule_text, rule_text
from kernelkiln.compilers.nvcc.errors import replayed
from kernelkiln.compilers.nvcc.flags import passed_to_host
from kernelkiln.engine.delivery import time_to_give_ns
from kernelkiln.engine.workspace import Workspace
from kernelkiln.frontends.commands.command import CompileCommand
from kernelkiln.frontends.commands.invocation import NotServed
from kernelkiln.model.outcome import Diagnosis
from kernelkiln.model.plan import Ready
from kernelkiln.model.task import Load
from kernelkiln.run.wire import Delivery, Order, message
from kernelkiln.state.receipts import read_log


def _rule_text(command: CompileCommand, workspace: Workspace, headers: str) -> str | None:
    """For its depfile. None if only the compiler can tell."""
    assert command.depfile
    if command.is_cuda:
        return rule_text(command.depfile, command.source, headers)
    return host_rule_text(command.depfile, command.source, headers, workspace.host.clang)


def reply_with_object(command: CompileCommand, workspace: Workspace, ready: Ready, stored: str) -> bytes:
    """Raises `NotServed`."""
    depfile, rule = command.depfile, None
    if depfile and (rule := _rule_text(command, workspace, ready.headers)) is None:
        raise NotServed("only the compiler can tell what its depfile lists")
    delivery = Delivery(
        stored=stored,
        partial=os.path.join(os.path.dirname(command.output), f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}"),
        object=command.output,
        depfile=depfile.path if depfile else "",
        rule=rule or "",
        messages=read_log(ready.stored),
        time_ns=str(time_to_give_ns(workspace, ready) or ""),
    )
    return message(Order.DELIVER, *delivery)


def _removes_output(command: CompileCommand, workspace: Workspace) -> bool:
    """After an error, clang removes what was at its output's path. gcc does if it had started its assembler."""
    host_words = passed_to_host(command.meaning) if command.is_cuda else words_of(command.meaning)
    return command.phase == "-c" and (bool(workspace.host.clang) or "-pipe" in host_words)


def reply_with_error(command: CompileCommand, workspace: Workspace, diagnosis: Diagnosis) -> bytes | None:
    """None if it cannot be told what the compiler would have printed, written and removed."""
    if not (last := replayed(diagnosis.steps, has_depfile=bool(command.depfile))):
        return None
    is_of_host = last.load in (Load.HOST_COMPILER, Load.WHOLE) and not command.is_program
    removed = command.output if is_of_host and _removes_output(command, workspace) else ""
    if removed and command.is_cuda and last.load == Load.WHOLE:
        return None
    if not command.depfile or diagnosis.headers is None:
        return message(Order.EXIT, "", "", removed, last.text, str(last.status))
    if (rule := _rule_text(command, workspace, diagnosis.headers)) is None:
        return None
    return message(Order.EXIT, command.depfile.path, rule, removed, last.text, str(last.status))
