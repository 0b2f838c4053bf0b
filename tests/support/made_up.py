"""Made-up workers for a real pool, with a made-up clock. Their graphs have the shapes of real ones."""

from dataclasses import dataclass, field

from kernelkiln.model.directions import News, Outline
from kernelkiln.model.items import Unit
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.model.task import Load
from kernelkiln.schedule.course import Course
from kernelkiln.schedule.pool import Reading

CLIMBING = (Load.DEVICE_FRONT_END, Load.HOST_FRONT_END, Load.HOST_COMPILER, Load.WHOLE)


def outline(unit):
    tasks = []

    def add(load, member, needs=(), needs_parsed=()):
        tasks.append(Outline(load, member, list(needs), list(needs_parsed)))
        return len(tasks) - 1

    if not unit.recipe.targets:
        return [Outline(Load.WHOLE, 0)]
    members = range(len(unit.members)) if unit.is_forked else [None]
    passes = range(1 + len(unit.recipe.targets))
    needs = [add(Load.PREPROCESSOR, member) for member in members for _ in passes]
    starts = [[add(Load.SHARED_START, None, needs)] if unit.is_forked else needs for _ in passes]
    for member in members:
        host, *devices = (add(Load.DEVICE_FRONT_END if n else Load.HOST_FRONT_END, member, starts[n]) for n in passes)
        for device in devices:
            add(Load.ASSEMBLER, member, [device])
        add(Load.HOST_COMPILER, member, [host], devices[-1:])
    return tasks


class Worker:
    """Its tasks take what a course predicts from the true costs."""

    def __init__(self, unit, true_cost):
        self.outline = outline(unit)
        parts = [Unit((member,)) for member in unit.members] if unit.is_forked else [unit]
        self.truth = Course(self.outline, len(unit.members), list(map(true_cost, parts)))._tasks
        self.began, self.passed, self.ended, self.told = {}, set(), set(), set()

    def used_bytes(self, now):
        parents = (each for each in self.truth if each.load is Load.SHARED_START and each.number in self.ended)
        used = sum(each.need.peak_bytes for each in parents)
        for number, began in self.began.items():
            task = self.truth[number]
            share = min((now - began) / task.need.seconds, 1) if task.load in CLIMBING else 1
            used += task.need.peak_bytes * share
        return int(used)

    def news(self, now):
        due = [number for number, began in self.began.items() if now - began >= self.truth[number].need.seconds]
        passed = [number for number in due if self.truth[number].load is Load.DEVICE_FRONT_END]
        ended = [number for number in due if number not in passed]
        for number in passed:
            self.truth[number].load, self.began[number] = Load.OPTIMISER, now
        for number in ended:
            del self.began[number]
        self.passed.update(passed)
        self.ended.update(ended)
        waiting = ((number, each) for number, each in enumerate(self.outline) if number not in self.told)
        ready = [n for n, each in waiting if self.ended >= set(each.needs) and self.passed >= set(each.needs_parsed)]
        news = News(() if self.told else self.outline, ready, passed, ended)
        self.told.update(ready)
        return news

    def members_ended(self):
        left = {each.member for number, each in enumerate(self.outline) if number not in self.ended}
        return {each.member for each in self.outline} - left - {None}


@dataclass
class History:
    """`moments` has the time, the busy cores, the bytes in use and the pool's tick. `orders` has when each began."""

    seconds: float = 0
    moments: list = field(default_factory=list)
    orders: list = field(default_factory=list)
    stops: int = 0

    def busy_share(self, cores):
        return sum(busy for _, busy, _, _ in self.moments) / len(self.moments) / cores


def play(pool, true_cost, step_seconds=1.0, until=100_000, after_ending=lambda job: None):
    history, workers, now = History(), {}, 0.0
    while pool.busy and now < until:
        for job, worker in list(workers.items()):
            pool.hear(job, worker.news(now), now)
            for position in sorted(worker.members_ended() - job.stored) if job.unit.is_forked else ():
                pool.member_stored(job, position, Attempt(Ending.COMPILED), now)
            if len(worker.ended) == len(worker.outline):
                del workers[job]
                after_ending(job)
                pool.finish(job, Attempt(Ending.COMPILED), now)
        used = {job.number: worker.used_bytes(now) for job, worker in workers.items()}
        started, stopped = pool.step(now, Reading(used, 2**62))
        while pool.orders:
            job, go = pool.orders.popleft()
            workers[job].began[go.task] = now
            history.orders.append((now, job.unit, workers[job].outline[go.task], go))
        for job in stopped:
            del workers[job]
            pool.finish(job, Attempt(Ending.STOPPED), now)
        for job in started:
            workers[job], job.is_directed = Worker(job.unit, true_cost), True
        busy = sum(max(len(worker.began), 1) for worker in workers.values())
        history.moments.append((now, busy, sum(used.values()), pool.tick(now)))
        history.stops += len(stopped)
        now += step_seconds
    history.seconds = now
    return history
