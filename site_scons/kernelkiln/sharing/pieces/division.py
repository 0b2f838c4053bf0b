"""One cicc. It is divided into pieces if that is asked for, spares an edit work, or lets the build end sooner."""

import functools
import os
import signal
import time
from collections.abc import Sequence

from kernelkiln.compilers.messages import message_blocks
from kernelkiln.compilers.nvcc.listing import Step
from kernelkiln.compilers.nvcc.ptx import Module, UnknownPtx
from kernelkiln.compilers.nvcc.stub import REGISTERS_KERNEL, UnknownStub, with_all_variables
from kernelkiln.model.task import Load, StepFailed, TaskContext, Work
from kernelkiln.sharing.fusing.shared_text import SharedText
from kernelkiln.sharing.pieces import layout
from kernelkiln.sharing.pieces.checks import check_dynamic_shared_memory, check_text, check_uses
from kernelkiln.sharing.pieces.crew import Crew, WholeHasEnded
from kernelkiln.sharing.pieces.forecast import Forecast, Survey, Whole, forecast, is_worth_a_survey
from kernelkiln.sharing.pieces.layout import Piece
from kernelkiln.sharing.pieces.merging import NotDivisible, merged_ptx
from kernelkiln.sharing.pieces.messages import merged_messages
from kernelkiln.sharing.pieces.runs import Made, PieceRuns
from kernelkiln.sharing.pieces.texts import Kernel, PieceTexts, marked_in
from kernelkiln.sharing.preprocess import read_bytes_as_text, write_text_as_bytes
from kernelkiln.sharing.reuse.cuda import CachedSteps
from kernelkiln.sharing.reuse.edits import LEAST_SECONDS, LastPass
from kernelkiln.sharing.reuse.pieces import CachedPieces
from kernelkiln.sharing.steps import Steps

# Nobody asks why a shorter compile is whole.
NOTABLE_SECONDS = 5


class _NothingToDivide(Exception):
    """The text has one kernel at most."""


def _first_error(said: str) -> str:
    """Without its place, which is in a piece's text."""
    errors = (block.headline.partition(": ")[2] for block in message_blocks(said) if block.severity == "error")
    return next(errors, said.strip().partition("\n")[0])[:200]


class _Division:
    """One run of one cicc's task."""

    def __init__(self, steps: Steps, cached: CachedSteps, cicc: Step, context: TaskContext) -> None:
        self._steps, self._cached, self._cicc, self._cores = steps, cached, cicc, context.threads
        self._dividing, self._crew = steps.assignment.steps.dividing, Crew(steps, cicc, context)
        self._pieces, self._product, self._began = CachedPieces(cached, cicc), cached.product, time.monotonic()
        self._last: LastPass | None = None
        self._kernels_of_whole: int | None = None
        self._surveyed: Made | None = None
        self._kernels: list[Kernel] = []
        self._order: list[str] = []
        self._names: dict[Kernel, str] = {}
        self._layout: list[Piece] = []
        self._stubs: dict[Piece, str] = {}
        self._made: dict[Piece, tuple[Made, Module]] = {}

    @functools.cached_property
    def _texts(self) -> PieceTexts:
        return PieceTexts(read_bytes_as_text(self._cicc.text), self._cached.is_renumbered(self._cicc))

    @functools.cached_property
    def _searchable(self) -> SharedText:
        return SharedText(self._texts.text)

    @functools.cached_property
    def _runs(self) -> PieceRuns:
        return PieceRuns(self._steps, self._pieces, self._cicc, self._texts)

    @functools.cached_property
    def _outline(self) -> str:
        """The same for texts that differ only within kernels."""
        return self._runs.action(self._texts.rest(())).digest

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _survey(self, checks_text: bool = True) -> Survey:
        """Find the kernels, by a compile with no body."""
        if not self._texts.has_bodies:
            raise _NothingToDivide
        rest, runs = self._texts.rest(()), self._runs
        self._surveyed = runs.find(rest)

        def run(context: TaskContext) -> None:
            self._surveyed = runs.run(rest, True, context._replace(pass_on=lambda: None), lambda _: None)

        if not self._surveyed:
            offer = self._crew.offer
            self._crew.start(run, Load.SURVEY, 0, offer.fixed_seconds if offer else 0, bool(offer and offer.idle_cores))
        if checks_text:
            check_text(self._searchable)
        self._crew.until(lambda: self._crew.is_idle)
        assert self._surveyed
        module = Module(self._surveyed.ptx)
        self._order = module.kernels
        self._names = {kernel: name for name in module.kernels if (kernel := marked_in(module.text_of(name)))}
        found = list(self._names)
        bodies = {kernel.body for kernel in found}
        self._kernels = [*found, *(Kernel(body, None) for body in self._texts.own_bodies if body not in bodies)]
        if len(found) < 2:
            raise _NothingToDivide
        return Survey(len(found), self._surveyed.shared_seconds + self._surveyed.seconds, self._surveyed.seconds)

    def _take(self, piece: Piece, made: Made) -> None:
        self._stubs[piece], self._made[piece] = made.stub, (made, Module(made.ptx))

    def _take_cached(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            if piece not in self._made and (made := self._runs.find(self._texts.rest(piece, self._kernels))):
                self._take(piece, made)

    def _run(self, piece: Piece, has_company: bool, context: TaskContext) -> None:
        def take_stub(stub: str) -> None:
            self._stubs[piece] = stub
            self._crew.notify()

        self._take(piece, self._runs.run(self._texts.rest(piece, self._kernels), has_company, context, take_stub))

    def _start(self, pieces: Sequence[Piece], seconds: float, are_spare: bool = False) -> None:
        self._layout = list(pieces)
        self._take_cached(pieces)
        lacking = [piece for piece in pieces if piece not in self._made]
        for piece in lacking:
            run = functools.partial(self._run, piece, len(lacking) > 1)
            self._crew.start(run, Load.DEVICE_FRONT_END, len(piece) / len(self._kernels), seconds, are_spare)

    def _give_stub(self, stub: str) -> None:
        self._cached.give_stub(self._cicc, stub.encode("latin-1"))

    def _finish(self) -> str:
        """The host compile need not wait for the optimisers. By then, a whole that has no stub yet has lost."""
        assert self._surveyed
        self._crew.until(lambda: len(self._stubs) == len(self._layout))
        stub = with_all_variables(self._surveyed.stub, self._stubs.values())
        if not self._cached.has_stub(self._cicc):
            self._crew.leave_to_subtasks()
            self._give_stub(stub)
        self._crew.until(lambda: self._crew.is_idle)
        results, modules = zip(*map(self._made.__getitem__, self._layout), strict=True)
        check_uses([made.uses for made in results], modules)
        check_dynamic_shared_memory(modules, lambda: self._searchable)
        ptx = merged_ptx(self._order, modules)
        self._crew.leave_to_subtasks()
        write_text_as_bytes(self._cicc.output, ptx)
        self._cached.divided.add(self._cicc.output)
        # Even one piece is not the text that plain nvcc would have been given.
        self._product.pieces = max(self._product.pieces, len(self._layout), 2)
        return merged_messages(self._surveyed.said, [made.said for made in results])

    def _as_asked(self) -> str:
        if self._dividing.against:
            raise NotDivisible(self._dividing.against)
        self._crew.leave_to_subtasks()
        survey = self._survey()
        self._start(layout.balanced(self._kernels, self._dividing.pieces, self._names), survey.repeated_seconds)
        return self._finish()

    def _after_edit(self, last: LastPass) -> str:
        self._crew.leave_to_subtasks()
        survey = self._survey(checks_text=not last.layout)
        earlier = [tuple(Kernel(*kernel) for kernel in piece) for piece in last.layout]
        self._take_cached(earlier)
        lacking = [kernel for kernel in self._kernels if not any(kernel in piece for piece in self._made)]
        digests = enumerate(zip(last.bodies, self._texts.body_digests(), strict=True))
        edited = {body for body, (old, new) in digests if old != new}
        kernel_seconds = max(last.seconds - survey.seconds, 0) / survey.kernels
        new = layout.after_edit(lacking, edited, kernel_seconds, survey.repeated_seconds, self._cores)
        self._start([*self._made, *new], survey.repeated_seconds + kernel_seconds * len(lacking) / max(len(new), 1))
        return self._finish()

    def _forecast(self, survey: Survey) -> Forecast | None:
        return self._crew.offer and forecast(self._crew.offer, self._progress(), survey)

    def _progress(self) -> Whole:
        if self._kernels_of_whole is None and self._cached.has_stub(self._cicc):
            self._kernels_of_whole = self._cached.stub_of(self._cicc).count(REGISTERS_KERNEL)
        return Whole(self._elapsed, self._kernels_of_whole)

    def _overtaking(self, whole: Work) -> str:
        crew, text_bytes = self._crew, os.path.getsize(self._cicc.text)
        crew.start_whole(whole)

        def is_wanted() -> bool:
            return bool(crew.offer and is_worth_a_survey(crew.offer, self._progress(), text_bytes))

        if not crew.until(is_wanted, LEAST_SECONDS) and self._pieces.keeps_last_pass and not self._dividing.against:
            # This is worked out while cicc runs, so that ptxas will not wait for it.
            _ = self._outline
        crew.until(is_wanted)
        if reason := self._dividing.against or (self._last and self._last.why_whole):
            crew.until(lambda: self._elapsed > NOTABLE_SECONDS)
            raise NotDivisible(reason)
        plan = crew.until(functools.partial(self._forecast, self._survey()))
        assert plan
        self._start(layout.balanced(self._kernels, plan.pieces, self._names), plan.seconds, plan.race)
        if not plan.race:
            crew.leave_to_subtasks()
        return self._finish()

    def _in_pieces(self, whole: Work) -> str:
        last = None if self._dividing.against else self._pieces.last_pass()
        self._last = last = last if last and last.outline == self._outline else None
        if self._dividing.pieces:
            return self._as_asked()
        if last and not last.why_whole and (last.layout or len(self._texts.own_bodies) > 1):
            return self._after_edit(last)
        return self._overtaking(whole)

    def _whole(self, whole: Work) -> str:
        """It has been running all along, has not begun, or has been abandoned."""
        crew, said = self._crew, list[str]()
        crew.stop_subtasks()
        self._layout = []
        if crew.has_left_to_subtasks:
            crew.start(
                lambda context: said.append(self._runs.run_whole(context, self._give_stub)),
                Load.DEVICE_FRONT_END,
                1,
                self._elapsed,
            )
            crew.until(lambda: crew.is_idle)
            return said[0]
        if not crew.whole:
            crew.start_whole(whole)
        assert crew.whole
        return crew.whole.result()

    def _either_way(self, whole: Work) -> tuple[str, str]:
        """The messages, and why there are no pieces."""
        reason = ""
        try:
            return self._in_pieces(whole), ""
        except (WholeHasEnded, _NothingToDivide):
            pass
        except NotDivisible as error:
            reason = str(error)
        except (UnknownPtx, UnknownStub) as error:
            reason = f"what cicc wrote for its pieces cannot be merged: {error}"
        except StepFailed as failure:
            # The pool must hear of a kill, which is probably for memory.
            if failure.status == -signal.SIGKILL:
                raise
            reason = f"a piece does not compile: {_first_error(failure.output)}"
        return self._whole(whole), reason

    def _seconds_as_whole(self) -> float:
        if not self._layout or not self._surveyed:
            return self._elapsed
        survey = self._surveyed
        own = (max(made.seconds - survey.seconds, 0) for made, _ in self._made.values())
        return self._last.seconds if self._last else survey.shared_seconds + survey.seconds + sum(own)

    def perform(self, whole: Work) -> str:
        try:
            said, reason = self._either_way(whole)
        finally:
            self._crew.stop_subtasks()
            self._crew.stop_whole()
            if "_runs" in vars(self):
                self._runs.close()
        self._product.why_whole = self._product.why_whole or reason
        seconds = self._seconds_as_whole()
        if self._pieces.keeps_last_pass and not self._dividing.against and seconds >= LEAST_SECONDS:
            reason = reason or (self._last.why_whole if self._last else "")
            last = LastPass(self._outline, self._texts.body_digests(), seconds, self._layout, reason)
            self._pieces.keep_last_pass(last)
        return said


def divisible(steps: Steps, cached: CachedSteps, front_end: Step, whole: Work) -> Work:
    """The work of a front end. `whole` must ask its context whether to `keep_running`."""
    if front_end is steps.listing.host_front_end or steps.assignment.steps.dividing.pieces == 1:
        return whole
    return lambda context: _Division(steps, cached, front_end, context).perform(whole)
