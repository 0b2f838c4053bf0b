import random

import pytest

from benchmarks.simulation import made_up_groups
from kernelkiln.base.quantities import GIB
from kernelkiln.model.arch import named
from kernelkiln.model.items import Item, Kind, Recipe, Unit
from kernelkiln.model.outcome import Attempt, Ending, Refusal
from kernelkiln.plan.admission import Capacity
from kernelkiln.plan.costs import Cost
from kernelkiln.schedule.events import Cause, Failed, Noted
from kernelkiln.schedule.guard import Reading
from kernelkiln.schedule.jobs import Ticket
from kernelkiln.schedule.pool import Pool

PLENTY = 10**9


def make_pool(jobs, cores=4, budget=1000, **options):
    """Each job is its instances, its seconds and its bytes."""
    groups = made_up_groups(
        [(size, Cost(seconds, 0, peak * 0.5, peak * 0.5 / size), 0) for size, seconds, peak in jobs]
    )
    pool = Pool(Capacity(cores, budget or PLENTY), budget, lambda unit: groups[unit.recipe].cost, **options)
    tickets = [Ticket(Unit(group.members)) for group in groups]
    for ticket in tickets:
        pool.submit(ticket)
    return pool, tickets


def failures(pool):
    return [event for event in pool.events if isinstance(event, Failed)]


def test_longest_first_with_light_jobs_in_the_gaps():
    pool, _ = make_pool([(1, 5, 50), (1, 100, 600), (1, 90, 600), (1, 200, 300)])
    assert [job.demand.seconds for job in pool.step(0, Reading({}, PLENTY))[0]] == [200, 100, 5]


def test_admission_follows_what_is_free_now():
    pool, _ = make_pool([(1, 10, 300)] * 3)
    assert len(pool.step(0, Reading({}, 700, promised_bytes=300))[0]) == 1
    assert len(pool.step(1, Reading({}, PLENTY))[0]) == 2


def test_a_second_build_waits_for_the_first():
    pool, _ = make_pool([(1, 10, 300)])
    assert pool.step(0, Reading({}, 400, promised_bytes=300, other_jobs=1)) == ([], [])


@pytest.mark.parametrize("ending", [Ending.KILLED, Ending.EXHAUSTED])
def test_retries_are_bounded_beside_a_build_that_comes_and_goes(ending):
    pool, _ = make_pool([(1, 10, 100)], budget=None)
    beside, tries = Reading({}, PLENTY, other_jobs=1), 0
    while pool.busy and tries < 20:
        (job,) = pool.step(tries, Reading({}, PLENTY))[0]
        pool.step(tries, beside)
        pool.finish(job, Attempt(ending, peak_bytes=100), tries)
        tries += 1
    assert (tries, [failure.cause for failure in failures(pool)]) == (6, [Cause.MEMORY])


def test_a_job_that_keeps_dying_beside_other_builds_pauses_and_is_never_given_up():
    pool, _ = make_pool([(1, 10, 300)])
    beside, tries = Reading({}, PLENTY, other_jobs=1), []
    for now in range(500):
        for job in pool.step(now, beside)[0]:
            pool.finish(job, Attempt(Ending.EXHAUSTED), now)
            tries.append(now)
    assert (tries, failures(pool)) == ([0, 1, 2, 10, 26, 58, 122, 242, 362, 482], [])
    assert [event for event in pool.events if isinstance(event, Noted)] == [
        Noted("k0 [simulated] ran out of memory 3 times; it pauses between tries while your other builds compile")
    ]


@pytest.mark.parametrize(("spare_bytes", "starts"), [(PLENTY, 1), (200, 0)])
def test_a_retry_goes_ahead_beside_another_build_if_there_is_memory(spare_bytes, starts):
    pool, _ = make_pool([(1, 10, 300)], budget=None)
    (job,) = pool.step(0, Reading({}, PLENTY, other_jobs=1))[0]
    pool.finish(job, Attempt(Ending.KILLED, peak_bytes=10), 1)
    assert len(pool.step(2, Reading({}, spare_bytes, other_jobs=1))[0]) == starts


@pytest.mark.parametrize("second_ending", [Ending.COMPILED, Ending.KILLED])
def test_one_kill_holds_a_retry_back_for_seconds_and_a_second_one_until_a_job_ends(second_ending):
    pool, _ = make_pool([(1, 900, 100), (1, 20, 100), (1, 10, 100)], cores=2, budget=None)
    long, killed = pool.step(0, Reading({}, PLENTY))[0]
    used = Reading({long.number: 50}, PLENTY)
    pool.finish(killed, Attempt(Ending.KILLED, peak_bytes=10), 1)
    assert [pool.step(now, used)[0] for now in (2, 11)] == [[], [killed]]
    assert pool.step(12, Reading({long.number: 50, killed.number: 90}, PLENTY)) == ([], [])
    pool.finish(killed, Attempt(second_ending, peak_bytes=90), 13)
    assert len(pool.step(100, used)[0]) == (second_ending is Ending.COMPILED)


def test_a_paused_build_starts_nothing():
    pool, _ = make_pool([(1, 10, 100)])
    assert [len(pool.step(0, Reading({}, PLENTY, is_paused=paused))[0]) for paused in (True, False)] == [0, 1]


def test_one_job_may_always_run():
    pool, _ = make_pool([(1, 10, 5000)] * 2)
    assert len(pool.step(0, Reading({}, PLENTY))[0]) == 1


@pytest.mark.parametrize(
    "reading", [Reading({1: 600, 2: 390}, PLENTY), Reading({1: 100, 2: 100}, -80, reserve_bytes=100)]
)
def test_pressure_stops_the_newest_job(reading):
    pool, _ = make_pool([(1, 20, 300), (1, 10, 300)])
    _, newest = pool.step(0, Reading({}, PLENTY))[0]
    assert pool.step(1, reading) == ([], [newest])


@pytest.mark.parametrize("keep_going", [False, True])
def test_the_first_error_stops_new_work_unless_told_otherwise(keep_going):
    pool, _ = make_pool([(1, 10, 100)] * 2, cores=1, keep_going=keep_going)
    pool.finish(pool.step(0, Reading({}, PLENTY))[0][0], Attempt(Ending.ERROR), 1)
    assert len(pool.step(1, Reading({}, PLENTY))[0]) == keep_going


def test_a_crash_is_not_retried():
    pool, _ = make_pool([(1, 10, 100)])
    pool.finish(pool.step(0, Reading({}, PLENTY))[0][0], Attempt(Ending.CRASHED), 1)
    assert [failure.cause for failure in failures(pool)] == [Cause.CRASH]
    assert not pool.busy


def test_a_lost_job_is_resubmitted_a_few_times():
    pool, _ = make_pool([(1, 10, 100)], isolated=True)
    attempts = 0
    while pool.busy:
        attempts += 1
        pool.finish(pool.step(attempts, Reading({}, PLENTY))[0][0], Attempt(Ending.LOST), attempts)
    assert (attempts, [failure.cause for failure in failures(pool)]) == (6, [Cause.EXECUTOR])


def run_under_hidden_limit(pool, limit, real_peak):
    """Compiles grow for ten steps. Past the limit the largest is killed. Returns the number of kills."""
    now, kills = 0, 0
    while pool.busy:
        now += 1
        assert now < 20_000, "retries are not bounded"
        used = {n: int(real_peak(job.unit) * min((now - job.began) / 10, 1)) for n, job in pool.running.items()}
        _, stopped = pool.step(now, Reading(used, PLENTY))
        for job in stopped:
            pool.finish(job, Attempt(Ending.STOPPED), now)
            del used[job.number]
        while sum(used.values()) > limit:
            largest = max(used, key=used.get)
            pool.finish(pool.running[largest], Attempt(Ending.KILLED), now)
            kills += 1
            del used[largest]
        for job in [job for job in pool.running.values() if now - job.began >= 12]:
            pool.finish(job, Attempt(Ending.COMPILED), now)
    return kills


@pytest.mark.parametrize("seed", range(100))
def test_whatever_fits_alone_is_built_under_a_hidden_limit(seed):
    chance = random.Random(seed)
    jobs = [
        (chance.randint(1, 30), chance.randint(5, 50), chance.randint(50, 900)) for _ in range(chance.randint(1, 12))
    ]
    real = [(chance.randint(100, 700), chance.randint(1, 100)) for _ in jobs]
    pool, tickets = make_pool(jobs, chance.randint(1, 16), chance.choice([None, 1000, 5000]))
    run_under_hidden_limit(pool, 1000, lambda unit: real[unit.recipe][0] + real[unit.recipe][1] * len(unit.members))
    assert failures(pool) == []
    for ticket in tickets:
        assert sorted(m.order for unit in ticket.compiled for m in unit.members) == [
            m.order for m in ticket.unit.members
        ]


def test_one_kill_teaches_the_limit():
    pool, _ = make_pool([(1, 12, 400)] * 40, cores=3, budget=None)
    assert run_under_hidden_limit(pool, 1000, lambda unit: 400) == 1


def test_only_an_instance_that_cannot_fit_alone_fails():
    pool, (ticket,) = make_pool([(8, 10, 300)], budget=None, keep_going=True)
    run_under_hidden_limit(pool, 1000, lambda unit: 2000 if "k5" in unit.names else 300)
    (failure,) = failures(pool)
    assert (failure.cause, failure.unit.names) == (Cause.MEMORY, ["k5"])
    assert failure.needed_bytes > 1000
    assert sum(len(unit.members) for unit in ticket.compiled) == 7


def files_pool(count, cost, cores=4, budget=1000, **ticket):
    recipe = Recipe("files", "", Kind.CUDA_FILE, (named("sm_80"),), (), limit=100)
    members = tuple(Item(f"f{n}", recipe, "", n, f"f{n}.cu") for n in range(count))
    pool = Pool(Capacity(cores, budget), budget, lambda unit: cost)
    pool.submit(Ticket(Unit(members), **ticket))
    return pool


@pytest.mark.parametrize(("known_seconds", "order"), [(250, ["known", "unknown"]), (150, ["unknown", "known"])])
def test_an_unmeasured_file_goes_first_unless_another_is_far_longer_than_any_file_so_far(known_seconds, order):
    costs = {
        "first": Cost(30, 0, 100, 0),
        "unknown": Cost(20, 0, 100, 0),
        "known": Cost(known_seconds, 0, 100, 0, measured=True),
    }
    recipe = Recipe("files", "", Kind.CUDA_FILE, (), ())
    pool = Pool(Capacity(1, 1000), 1000, lambda unit: costs[unit.names[0]])
    for number, name in enumerate(costs):
        pool.submit(Ticket(Unit((Item(name, recipe, "", number, f"{name}.cu"),))))
    started = []
    for now in (0, 100, 200):
        (job,) = pool.step(now, Reading({}, PLENTY))[0]
        started += job.unit.names
        pool.finish(job, Attempt(Ending.COMPILED), now + 100)
        pool.repack(now + 100)
    assert started == ["first", *order]


def test_time_left_is_unknown_until_a_compile_is_measured():
    pool, _ = make_pool([(1, 10, 100)] * 2, cores=1)
    (job,) = pool.step(0, Reading({}, PLENTY))[0]
    assert pool.tick(1).seconds_left is None
    pool.finish(job, Attempt(Ending.COMPILED), 10)
    assert pool.tick(10).seconds_left == 10


def test_a_light_compile_tells_nothing_of_the_dear_ones_beside_it():
    pool, _ = make_pool([(1, 100, 100), (1, 100, 100), (1, 5, 100)])
    first, _, light = pool.step(0, Reading({}, PLENTY))[0]
    pool.finish(light, Attempt(Ending.COMPILED), 5)
    assert [pool.tick(now).seconds_left for now in (5, 90, 600)] == [None] * 3
    pool.finish(first, Attempt(Ending.COMPILED), 600)
    assert pool.tick(600).seconds_left == 260


def test_readings_are_rare_only_while_jobs_are_old_and_memory_is_ample():
    pool, _ = make_pool([(1, 100, GIB)] * 2, cores=2, budget=20 * GIB)
    jobs = pool.step(0, Reading({}, 100 * GIB))[0]
    assert (pool.calm_seconds(1), pool.calm_seconds(50)) == (0.02, 1)
    pool.step(50, Reading({job.number: 9 * GIB for job in jobs}, 100 * GIB))
    assert pool.calm_seconds(50) == 0.25
    pool.step(51, Reading({job.number: GIB for job in jobs}, 0))
    assert pool.calm_seconds(51) == 0


def test_time_left_is_known_at_once_from_learned_costs():
    pool = files_pool(1, Cost(20, 2, 100, 0, measured=True))
    assert pool.tick(0).seconds_left == 22


@pytest.mark.parametrize(("parts", "waiting"), [([[0], [1], [2], [3]], [True] * 3), ([[0, 1], [2], [3]], [False] * 3)])
def test_what_one_unit_learns_of_its_files_spares_the_others_the_check(parts, waiting):
    recipe = Recipe("files", "", Kind.CUDA_FILE, (named("sm_80"),), (), limit=100)
    whole = Unit(tuple(Item(f"f{n}", recipe, "", n, f"f{n}.cu") for n in range(16)))
    pool, ticket = Pool(Capacity(1, 1000), 1000, lambda unit: Cost(20, 2, 100, 0)), Ticket(whole, may_fork=True)
    pool.submit(ticket, whole.divided(4))
    (job,) = pool.step(0, Reading({}, PLENTY))[0]
    pool.finish(job, Attempt(Ending.FUSION_REFUSED, refusal=Refusal(parts, "state")), 1)
    assert [ticket.waiting[order].unit.is_forked for order in (4, 8, 12)] == waiting


def test_members_that_fuse_with_no_other_are_forked_once_and_a_kill_parts_them():
    pool = files_pool(5, Cost(20, 2, 100, 0), may_fork=True)
    (job,) = pool.step(0, Reading({}, PLENTY))[0]
    pool.finish(job, Attempt(Ending.FUSION_REFUSED, refusal=Refusal([[0], [1, 2], [3], [4]], "state")), 1)
    forked, fused = pool.step(2, Reading({}, PLENTY))[0]
    assert (forked.unit.names, forked.unit.is_forked, fused.unit.is_fused) == (["f0", "f3", "f4"], True, True)
    pool.finish(fused, Attempt(Ending.COMPILED), 3)
    pool.finish(forked, Attempt(Ending.EXHAUSTED), 4)
    assert [job.unit.names for job in pool.step(5, Reading({}, PLENTY))[0]] == [["f0"], ["f3"], ["f4"]]


def guessing_pool(jobs, **options):
    groups = made_up_groups([(1, Cost(seconds, 0, peak, 0), 0) for seconds, peak in jobs])
    pool = Pool(Capacity(options["cores"], 1000), 1000, lambda unit: groups[unit.recipe].cost, keep_going=True)
    tickets = [Ticket(Unit(group.members), is_guess=True) for group in groups]
    for ticket in tickets:
        pool.submit(ticket)
    return pool, tickets


def want(pool, ticket):
    pool.want(ticket, ticket.unit.members[0].order)


def test_guesses_leave_one_core_for_what_is_asked_for():
    pool, tickets = guessing_pool([(30, 10), (20, 10), (10, 10), (5, 10)], cores=3)
    assert [job.ticket for job in pool.step(0, Reading({}, PLENTY))[0]] == tickets[:2]
    want(pool, tickets[3])
    assert [job.ticket for job in pool.step(1, Reading({}, PLENTY))[0]] == [tickets[3]]


def test_a_guess_gives_its_memory_up_for_what_is_asked_for():
    pool, (guess, asked) = guessing_pool([(30, 600), (20, 600)], cores=4)
    (running,) = pool.step(0, Reading({}, PLENTY))[0]
    want(pool, asked)
    assert pool.step(1, Reading({}, PLENTY)) == ([], [running])
    pool.finish(running, Attempt(Ending.STOPPED), 2)
    assert ([job.ticket for job in pool.step(3, Reading({}, PLENTY))[0]], len(guess.waiting)) == ([asked], 1)


@pytest.mark.parametrize("seed", range(30))
def test_whatever_is_guessed_or_withdrawn_what_is_asked_for_settles(seed):
    chance = random.Random(seed)
    jobs = [(chance.randint(1, 50), chance.randint(10, 900)) for _ in range(8)]
    pool, tickets = guessing_pool(jobs, cores=chance.randint(1, 4))
    asked, withdrawn = chance.sample(tickets, 4), []
    for now in range(200):
        if now < len(asked):
            want(pool, asked[now])
        elif now == len(asked):
            pool.withdraw(withdrawn := chance.sample(tickets, 3))
        for job in pool.step(now, Reading({}, PLENTY))[1]:
            pool.finish(job, Attempt(Ending.STOPPED), now)
        assert sum(job.demand.peak_bytes for job in pool.running.values()) <= 1000
        if pool.running and chance.random() < 0.3:
            pool.finish(chance.choice(list(pool.running.values())), Attempt(Ending.COMPILED), now)
    assert all(ticket.compiled for ticket in asked)
    assert not pool.busy and all(ticket.ended for ticket in withdrawn)
