"""The pool's choices among the tasks of running jobs."""

import itertools
import random
from dataclasses import replace

import pytest

from kernelkiln.model.arch import named
from kernelkiln.model.directions import News, Outline, Subtask
from kernelkiln.model.items import Item, Kind, Recipe, Unit
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.model.task import Load, Portion
from kernelkiln.plan.admission import Capacity
from kernelkiln.plan.costs import Cost, forked_cost
from kernelkiln.report.countdown import Countdown
from kernelkiln.schedule.events import Ended, MemberCompiled
from kernelkiln.schedule.guard import Reading
from kernelkiln.schedule.jobs import Ticket
from kernelkiln.schedule.pool import Pool
from support.made_up import play

PLENTY = 10**9
SHORT, LONG = Cost(18, 2, 100, 0), Cost(100, 500, 100, 0)


class Build:
    """A pool whose files have a guessed and a true cost."""

    def __init__(self, cores, budget=10_000):
        self.guesses, self.truths, self._orders = {}, {}, itertools.count()
        self.pool = Pool(Capacity(cores, budget), budget, self._guess)

    def _guess(self, unit):
        costs = [self.guesses[member] for member in unit.members]
        return forked_cost(costs) if unit.is_forked else costs[0]

    def add(self, guess, truth=None, files=1, architectures=1, forks=False, **ticket):
        recipe = Recipe("files", "", Kind.CUDA_FILE, tuple(map(named, ["sm_80", "sm_90"][:architectures])), ())
        members = tuple(Item(f"f{n}", recipe, "", n, f"f{n}.cu") for n in itertools.islice(self._orders, files))
        self.guesses |= dict.fromkeys(members, guess)
        self.truths |= dict.fromkeys(members, truth or guess)
        self.pool.submit(ticket := Ticket(Unit(members, forks), **ticket))
        return ticket

    def play(self, **options):
        return play(self.pool, lambda unit: self.truths[unit.members[0]], **options)


def starts(history, ticket, *loads):
    return [now for now, unit, task, _ in history.orders if unit is ticket.unit and task.load in loads]


def test_a_long_files_passes_run_side_by_side_while_short_files_wait():
    build = Build(4)
    long = build.add(LONG, architectures=2)
    for _ in range(40):
        build.add(SHORT)
    history = build.play()
    front_ends = starts(history, long, Load.HOST_FRONT_END, Load.DEVICE_FRONT_END)
    assert len(front_ends) == 3 and max(front_ends) < 80
    assert history.busy_share(4) > 0.85


def test_a_file_that_looked_short_gets_more_cores_once_it_is_seen_to_be_late():
    build = Build(4)
    long = build.add(replace(SHORT, instance_seconds=3), LONG, architectures=2)
    for _ in range(40):
        build.add(SHORT)
    history = build.play()
    _, second = starts(history, long, Load.DEVICE_FRONT_END)
    assert second < starts(history, long, Load.ASSEMBLER)[0] - 50


def test_jobs_of_one_length_each_keep_one_core_and_begin_with_cicc():
    build = Build(2)
    first, *_ = [build.add(SHORT) for _ in range(20)]
    history = build.play()
    device, host = (starts(history, first, load)[0] for load in (Load.DEVICE_FRONT_END, Load.HOST_FRONT_END))
    assert host > device + 5


def test_a_second_ptxas_goes_before_much_shorter_jobs():
    build = Build(2)
    build.add(Cost(10, 90, 100, 0))
    for _ in range(300):
        build.add(Cost(1, 1, 100, 0))
    (job, light), ptxas = build.pool.step(0, Reading({}, PLENTY))[0], Outline(Load.ASSEMBLER, 0)
    build.pool.hear(job, News([ptxas, ptxas], ready=[0, 1]), 0)
    build.pool.finish(light, Attempt(Ending.COMPILED), 1)
    assert [go.task for go in orders_at(build, 1)] == [0, 1]


def test_ptxas_gets_threads_from_idle_cores():
    build = Build(16)
    build.add(LONG)
    assert [go.threads for _, _, task, go in build.play().orders if task.load is Load.ASSEMBLER] == [16]


def test_a_measured_job_that_takes_much_of_the_time_left_goes_before_unmeasured_ones():
    build = Build(4)
    for _ in range(30):
        build.add(SHORT)
    build.pool.step(0, Reading({}, PLENTY))
    late, _ = (build.add(Cost(10, seconds, 100, 0, measured=True)) for seconds in (100, 20))
    build.pool.finish(build.pool.running[1], Attempt(Ending.COMPILED), 100)
    assert [job.ticket for job in build.pool.step(100, Reading({}, PLENTY))[0]] == [late]


def test_only_the_longest_of_several_overdue_ciccs_is_doubted_much():
    build = Build(6)
    jobs = [running_cicc(build, replace(LONG, instance_seconds=seconds)) for seconds in (300, 500, 400)]
    for job in jobs:
        build.pool.hear(job, News(passed=[0]), 50)
    assert [offer.doubt for offer in orders_at(build, 90)] == [0.5] * 3
    assert [offer.doubt for offer in orders_at(build, 120)] == [0.5, 2, 0.5]


def running_cicc(build, guess):
    """The job of a file whose divisible cicc has started at time 0."""
    build.add(guess)
    (job,) = [job for job in build.pool.step(0, Reading({}, PLENTY))[0] if build.guesses[job.unit.members[0]] is guess]
    build.pool.hear(job, News([Outline(Load.DEVICE_FRONT_END, 0, is_divisible=True)], ready=[0]), 0)
    build.pool.step(0, Reading({}, PLENTY))
    return job


def orders_at(build, now):
    build.pool.orders.clear()
    build.pool.step(now, Reading({}, PLENTY))
    return [order for _, order in build.pool.orders]


@pytest.mark.parametrize(("budget", "cores"), [(10_000, 16), (450, 4), (150, None)])
def test_a_cicc_is_offered_the_idle_cores_that_the_memory_allows(budget, cores):
    build = Build(16, budget)
    running_cicc(build, LONG)
    assert [offer.cores for offer in orders_at(build, 1)] == ([cores] if cores else [])


def test_on_full_cores_only_a_cicc_that_may_outlast_the_rest_gets_an_offer():
    build = Build(4)
    for _ in range(40):
        build.add(replace(SHORT, measured=True))
    running_cicc(build, replace(SHORT, instance_seconds=3))
    assert not orders_at(build, 10)
    (offer,) = orders_at(build, 1000)
    assert (offer.cores, offer.idle_cores) == (4, 0)


@pytest.mark.parametrize("seed", range(10))
def test_pieces_stay_within_the_cores_and_the_memory(seed):
    chance = random.Random(seed)
    cores, budget, pieces = chance.randint(2, 8), chance.randint(200, 900), chance.randint(2, 12)
    build = Build(cores, budget)
    job, numbers = running_cicc(build, LONG), list(range(1, pieces + 1))
    added = [Subtask(0, Load.DEVICE_FRONT_END, Portion(number, 1 / pieces, 10)) for number in numbers]
    build.pool.hear(job, News(ready=numbers, waiting=[0], added=added), 1)
    running, started = [], []
    for now in range(1, pieces + 1):
        started += (new := [order.task for order in orders_at(build, now)])
        running += new
        assert len(running) == min(cores, budget // 100, pieces + 1 - now)
        build.pool.hear(job, News(ended=[running.pop(0)]), now)
    assert sorted(started) == numbers


def test_a_job_past_its_peak_lets_the_next_one_start():
    build = Build(2, budget=1000)
    first, second = (build.add(Cost(20, 100, 50, 500)) for _ in range(2))
    history = build.play()
    assert starts(history, second, Load.DEVICE_FRONT_END) < starts(history, first, Load.ASSEMBLER)
    assert history.stops == 0


def test_short_jobs_use_the_memory_that_a_long_front_end_will_need_only_later():
    build = Build(2, budget=1000)
    long = build.add(Cost(100, 900, 100, 800))
    short = [build.add(replace(SHORT, fixed_bytes=200)) for _ in range(30)]
    history = build.play()
    (long_began,) = starts(history, long, Load.DEVICE_FRONT_END)
    assert starts(history, short[1], Load.DEVICE_FRONT_END)[0] < long_began + 100
    assert (history.stops, max(used for _, _, used, _ in history.moments) <= 1000) == (0, True)


@pytest.mark.parametrize(("peak_bytes", "has_huge_pages"), [(500, True), (900, False)])
def test_memory_is_spent_on_speed_only_while_it_is_ample(peak_bytes, has_huge_pages):
    build = Build(1, budget=1000)
    build.add(replace(SHORT, fixed_bytes=peak_bytes))
    orders = build.play().orders
    assert [go.huge_pages for _, _, task, go in orders if task.load is Load.DEVICE_FRONT_END] == [has_huge_pages]


def test_a_unit_that_runs_far_past_its_estimate_is_split_over_idle_cores():
    build = Build(4)
    build.add(SHORT, Cost(20, 200, 100, 0), files=4)
    build.play()
    ended = [(len(each.unit.members), each.attempt.ending) for each in build.pool.events if isinstance(each, Ended)]
    assert ended == [(4, Ending.STOPPED), *[(1, Ending.COMPILED)] * 4]


def test_forked_members_end_one_by_one_and_a_stop_loses_only_those_in_flight():
    build = Build(2)
    ticket = build.add(Cost(50, 10, 100, 0), files=8, forks=True)
    history = build.play(until=120)
    stored = [each for each in build.pool.events if isinstance(each, MemberCompiled)]
    begun = starts(history, ticket, Load.DEVICE_FRONT_END)
    assert 2 <= len(stored) < 8 and len(begun) <= len(stored) + 2
    assert ticket.ended == {each.item.order for each in stored}
    build.pool.finish(*build.pool.running.values(), Attempt(Ending.EXHAUSTED), 120)
    assert set(ticket.waiting) == set(range(8)) - ticket.ended


def test_the_member_that_is_asked_for_goes_first():
    build = Build(1)
    ticket = build.add(SHORT, files=4, forks=True, is_guess=True)
    build.pool.want(ticket, 2)
    build.play()
    assert next(each.item.order for each in build.pool.events if isinstance(each, MemberCompiled)) == 2


def test_a_job_that_waits_for_its_twin_leaves_its_core_to_a_guess():
    build = Build(2)
    build.add(SHORT)
    for _ in range(2):
        build.add(SHORT, is_guess=True)
    pool, reading = build.pool, Reading({}, PLENTY)
    asked, _ = pool.step(0, reading)[0]
    pool.hear(asked, News([Outline(Load.LOOK, 0)], ready=[0]), 1)
    assert pool.step(1, reading) == ([], [])
    pool.hear(asked, News(passed=[0]), 2)
    assert (len(pool.step(2, reading)[0]), asked.claim_bytes) == (1, 0)


def random_build(seed, budget=10_000):
    """Its guesses are all too low, and each by another factor."""
    chance = random.Random(seed)
    cores = chance.randint(2, 8)
    build, tickets = Build(cores, budget), []
    for _ in range(cores * 4):
        guess = Cost(chance.uniform(20, 60), chance.uniform(1, 20), chance.randint(50, 300), chance.randint(0, 50))
        truth = guess.scaled(seconds=chance.uniform(1.5, 3))
        tickets.append(build.add(guess, truth, chance.randint(1, 4), chance.randint(1, 2), chance.random() < 0.2))
    return build, tickets, cores


@pytest.mark.parametrize("seed", range(10))
def test_any_build_ends_within_its_cores_and_its_budget(seed):
    budget = random.Random(seed).randint(900, 2000)
    build, tickets, cores = random_build(seed, budget)
    history = build.play(step_seconds=3)
    assert all(len(ticket.ended) == len(ticket.unit.members) for ticket in tickets) and not build.pool.busy
    assert max(busy for _, busy, _, _ in history.moments) <= cores
    assert max(used for _, _, used, _ in history.moments) <= budget


@pytest.mark.parametrize("seed", range(10))
def test_cores_stay_busy_and_time_left_is_within_a_factor_of_two_from_a_fifth_on(seed):
    build, _, cores = random_build(seed)
    history = build.play(step_seconds=2)
    assert history.busy_share(cores) > 0.85
    for now, _, _, tick in history.moments:
        if 0.25 < now / history.seconds < 0.8:
            assert 0.5 < tick.seconds_left / (history.seconds - now) < 2


def test_progress_names_the_job_that_the_end_waits_for():
    build = Build(4)
    long = build.add(LONG)
    for _ in range(8):
        build.add(SHORT)
    assert {tick.awaited for now, _, _, tick in build.play().moments if 5 < now < 300} == {long.unit}


def test_the_time_left_that_is_told_never_rises():
    assert list(map(Countdown().tell, [100, 90, 120, 200, 170, 80])) == [100, 90, 90, None, 90, 80]


def test_a_stopped_job_starts_again_once_another_is_past_its_peak():
    build = Build(2, budget=1000)
    first, second = (build.add(Cost(20, 100, 50, 300), Cost(20, 100, 50, 500)) for _ in range(2))
    history = build.play()
    assert history.stops == 1
    assert starts(history, second, Load.DEVICE_FRONT_END)[1] < starts(history, first, Load.ASSEMBLER)[0]


def test_no_time_left_is_promised_for_a_job_that_is_overdue():
    build = Build(2)
    build.add(SHORT, LONG)
    ticks = {now: tick for now, _, _, tick in build.play().moments}
    assert (ticks[2].is_overdue, ticks[100].is_overdue) == (False, True)
