"""Compiling the kernels of lazy files: ahead with `kernelkiln warm`, and for a program at their first use."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from kernelkiln.base.conditions import never
from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.quantities import count, some
from kernelkiln.base.user import is_writable
from kernelkiln.cache.kernel_files import write_kernel_file
from kernelkiln.cache.store import LAYOUT
from kernelkiln.cli.call import Call
from kernelkiln.cli.commands import COMMANDS
from kernelkiln.engine.engine import Engine
from kernelkiln.engine.lazy_kernels import KernelCompiler, Wanted
from kernelkiln.frontends.lazy_products import payloads_in
from kernelkiln.frontends.usage import read_used_kernels
from kernelkiln.model.items import Unit
from kernelkiln.model.lazy import WHOLE_FILE
from kernelkiln.report.first_use import KernelProgress
from kernelkiln.run.own_gpus import narrowing_for
from kernelkiln.schedule.jobs import Ticket
from kernelkiln.schedule.priority import Priority
from kernelkiln.settings import COMMAND_LINE, Settings, read_settings, temporary_home
from kernelkiln.sharing.lazy.deferral import pass_for
from kernelkiln.sharing.lazy.records import Kind, Module, Payload, payloads_of, records_in
from kernelkiln.toolkits.choice import make_locator
from kernelkiln.toolkits.device_tools import DeviceTools, find_device_tools


def _settings(call: Call) -> Settings:
    """A lazy program reads no pyproject.toml, so only the environment and the user's file name its cache."""
    settings = replace(read_settings(call.variables, call.environ, None, call.cwd), executor="local", shard=None)
    return settings if is_writable(settings.tools) else replace(settings, tools=temporary_home() / "tools")


def _compile(
    call: Call, settings: Settings, wanted: Sequence[Wanted], occasion: str, is_abandoned: Callable[[], bool] = never
) -> list[list[Module]]:
    """The modules for each that is wanted, and none where a compile failed. Those are in the cache afterwards."""
    locator = make_locator(settings, call.environ, call.console.say)
    find = functools.cache(functools.partial(find_device_tools, locator, settings.cuda))

    def find_tools(payload: Payload) -> DeviceTools:
        try:
            return find(payload.nvcc, payload.file.laziness)
        except KilnError as error:
            raise KilnError(f"{payload.file.name} cannot be compiled: {error}") from None

    engine = Engine(settings, call.environ, keep_going=True, interrupted=is_abandoned)
    with tempfile.TemporaryDirectory(prefix="kernelkiln-kernels-") as scratch, contextlib.closing(engine):
        compiler = KernelCompiler(settings, call.environ, Path(scratch), find_tools)
        engine.listeners.append(KernelProgress(call.console, compiler.jobs, occasion, settings.verbose))
        left = list(wanted)
        while pairs := [(each, item) for each in left for item in compiler.items_for(each)]:
            tickets = [Ticket(Unit((item,))) for _, item in pairs]
            engine.submit(compiler, [(ticket, [ticket.unit], Priority.NORMAL) for ticket in tickets])
            engine.wait_until(lambda: engine.is_idle)
            failed = {id(each) for each, item in pairs if not compiler.has_made(item)}
            left = [each for each in left if id(each) not in failed]
    succeeded = set(map(id, left))
    modules = [compiler.modules_for(each) if id(each) in succeeded else [] for each in wanted]
    if settings.cache and not settings.cache_readonly:
        for module in (module for each in modules for module in each):
            try:
                write_kernel_file(settings.cache, module.name, module.encode())
            except OSError as error:
                if not occasion:
                    raise
                engine.say_once(f"going on without writing to the cache: {explain(error)}")
    engine.close_cache(settings)
    return modules


def _has_hung_up(descriptor: int) -> bool:
    events = select.poll()
    events.register(descriptor, 0)
    return bool(events.poll(0))


def first_use(call: Call) -> int:
    """A lazy program sends a file's records with what it wants, and reads a module for each pass."""
    records = list(records_in(sys.stdin.buffer.read()))
    asked = {record.kind: record.data for record in records}
    if Kind.WANTED_PASSES not in asked or Kind.FILE not in asked:
        raise KilnError("only a lazy program runs this command; to compile ahead, type kernelkiln warm FILE")
    wanted = Wanted(payloads_of(records)[0], asked[Kind.WANTED_PASSES], [asked[Kind.WANTED_KERNEL].decode("latin-1")])
    settings = _settings(call)
    if settings.cache and not settings.cache_readonly and not is_writable(settings.cache / LAYOUT):
        settings = replace(settings, cache=temporary_home() / "cache")
    output = sys.stdout.fileno()
    (modules,) = _compile(call, settings, [wanted], ", on its first use", functools.partial(_has_hung_up, output))
    with contextlib.suppress(BrokenPipeError), open(output, "wb", closefd=False) as stream:
        stream.writelines(module.encode() for module in modules)
    return 0 if modules else 1


def _check_for_warm(call: Call, settings: Settings) -> None:
    if not call.operands:
        raise KilnError("name a program, a library, a wheel, a folder or a Python package that lazy= built")
    for name, (text, origin) in settings.given.items():
        if origin == COMMAND_LINE and name not in COMMANDS["warm"].variables:
            raise KilnError(f"{name}={text} has no effect on `kernelkiln warm`; drop it")
    if settings.cache is None or settings.cache_readonly:
        raise KilnError("warm compiles into the cache, which is off or read-only; add cache=FOLDER")


def _passes(payload: Payload, gpus: Sequence[int]) -> list[int]:
    passes = payload.file.passes
    numbers = {pass_for(gpu, payload.file) for gpu in gpus} if gpus else set(range(len(passes)))
    return sorted(number for number in numbers if number is not None)


def warm(call: Call) -> int:
    settings = _settings(call)
    _check_for_warm(call, settings)
    # PyTorch's and CMake's lists of architectures are what a build asks for.
    is_own_arch = settings.origin("arch") in (COMMAND_LINE, "KERNELKILN_ARCH")
    narrowing = narrowing_for(settings, call.environ) if is_own_arch else None
    gpus = [target.number for target in narrowing.gpus] if narrowing else []
    used = read_used_kernels(settings.usage, call.console.say) if settings.usage else None
    payloads = {payload.key: payload for name in call.operands for payload in payloads_in(name, call.cwd)}.values()
    wanted = [
        Wanted(each, _passes(each, gpus), [WHOLE_FILE] if used is None else used.of(each.file)) for each in payloads
    ]
    if unfit := [each.payload.file.name for each in wanted if not each.passes]:
        problem = f"{some(unfit)} {'have' if unfit[1:] else 'has'} no target that runs on {narrowing}"
        if len(unfit) == len(wanted):
            raise KilnError(f"{problem}; build with one, or name another GPU")
        call.console.say(problem)
    wanted = [each for each in wanted if each.passes and each.kernels]
    modules = _compile(call, settings, wanted, "")
    done = [each for each, own in zip(wanted, modules, strict=True) if own]
    kernels = sum(len(each.payload.file.kernels if WHOLE_FILE in each.kernels else each.kernels) for each in done)
    text = f"{settings.cache} has {count(kernels, 'kernel')} of {count(len(done), 'file')}"
    text += "" if used is None else f"; the usage log names {len(used)}"
    failed = [each.payload.file.name for each, own in zip(wanted, modules, strict=True) if not own]
    data = {"cache": os.fspath(settings.cache or ""), "files": len(done), "kernels": kernels, "failed": failed}
    call.show(data, text + (f"; {some(failed)} did not compile" if failed else ""))
    return 1 if failed else 0
