import random
from dataclasses import replace

import pytest

from benchmarks import simulation
from benchmarks.simulation import CUTLASS, made_up_groups
from kernelkiln.base.quantities import GIB
from kernelkiln.compilers.nvcc.flags import parse, threads
from kernelkiln.model.items import Item, Kind, Recipe, Unit
from kernelkiln.plan import shard
from kernelkiln.plan.admission import Capacity
from kernelkiln.plan.costs import Cost, Sample, Weight, first_guess, fit, forked_cost
from kernelkiln.plan.cover import cover
from kernelkiln.plan.own_text import read_own_text
from kernelkiln.plan.pack import Group, pack


def random_groups(chance):
    def cost():
        return Cost(
            chance.uniform(0.5, 30), chance.uniform(0.05, 5), chance.uniform(1e8, 5e9), chance.uniform(1e6, 3e8)
        )

    return made_up_groups(
        [(chance.randint(1, 150), cost(), chance.choice([0, 0, 1, 5])) for _ in range(chance.randint(1, 5))]
    )


@pytest.mark.parametrize(("cores", "gib", "units"), [(2, 22, 2), (4, 40, 3), (16, 120, 12), (128, 1000, 96)])
def test_one_wave_fills_the_cores_with_units_or_with_their_passes(cores, gib, units):
    assert len(pack(made_up_groups([(96, Weight.CUTLASS.value, 0)]), Capacity(cores, gib * GIB))) == units


@pytest.mark.parametrize("seed", range(30))
def test_every_instance_is_packed_once_and_units_fit(seed):
    chance = random.Random(seed)
    groups, capacity = random_groups(chance), Capacity(chance.randint(1, 64), chance.randint(2, 200) * GIB)
    units = pack(groups, capacity)
    assert sorted(member.order for unit in units for member in unit.members) == list(
        range(sum(len(g.members) for g in groups))
    )
    for unit in units:
        group, size = groups[unit.recipe], len(unit.members)
        assert {member.recipe for member in unit.members} == {unit.recipe}
        assert size <= (group.limit or size)
        assert size == 1 or group.cost.demand(size).peak_bytes <= capacity.memory_bytes


@pytest.mark.parametrize(("cores", "memory_bytes"), simulation.MACHINES)
def test_simulated_builds_are_near_the_lower_bound(cores, memory_bytes):
    outcome = simulation.on_machine(made_up_groups([(5000, CUTLASS, 0)]), cores, memory_bytes)
    assert outcome.instances == 5000
    assert outcome.peak_bytes <= memory_bytes
    assert 1 <= outcome.seconds / simulation.lower_bound(5000, CUTLASS, cores, memory_bytes) <= 1.15


@pytest.mark.parametrize(("cores", "gib"), [(2, 8), (16, 16), (64, 64), (256, 1024)])
def test_light_jobs_never_starve_heavy_ones(cores, gib):
    huge = replace(CUTLASS, fixed_seconds=60, fixed_bytes=6e9)
    groups = made_up_groups(
        [(2000, CUTLASS, 0), (60, huge, 1), (2000, Weight.LIGHT.value, 0), (940, Weight.HOST.value, 1)]
    )
    outcome = simulation.on_machine(groups, cores, gib * GIB)
    assert outcome.instances == 5000
    assert outcome.peak_bytes <= gib * GIB
    assert outcome.longest_wait <= 1.1


def test_costs_are_learned_as_a_fixed_part_and_a_slope():
    cost = fit([Sample(n, 30 + 3 * n, 4 * GIB + n * GIB // 4) for n in (2, 8, 16)], Weight.CUTLASS.value)
    assert cost.demand(32)[:2] == pytest.approx((126, 12 * GIB))
    assert fit([Sample(8, 90, 6 * GIB)], Weight.CUTLASS.value).demand(8)[:2] == pytest.approx((90, 6 * GIB))


def test_threads_count_as_cores_and_as_memory():
    assert threads(parse(["--threads", "4"]), targets=3, cores=16) == 3
    assert threads(parse(["--split-compile=0"]), targets=1, cores=8) == 8
    one, three = (first_guess(Weight.CUTLASS, [], count, None).demand(1) for count in (1, 3))
    assert (three.cores, three.peak_bytes) == (3, 3 * one.peak_bytes)


@pytest.mark.parametrize("seed", range(20))
def test_shards_divide_everything_evenly(seed):
    chance = random.Random(seed)
    groups, count = random_groups(chance), chance.randint(1, 9)
    shares = shard.divide(groups, count)
    price = [g.cost.demand(min(g.largest, 8)).seconds / min(g.largest, 8) for g in groups]
    loads = [sum(price[member.recipe] for member in share) for share in shares]
    assert [member for share in shares for member in share] == [member for group in groups for member in group.members]
    assert len(shares) == count
    assert max(loads) <= sum(loads) / count + max(price) + 0.01


@pytest.mark.parametrize("seed", range(30))
def test_a_whole_earlier_plan_is_found_among_stray_units(seed):
    chance = random.Random(seed)
    cuts = [0, *sorted(chance.sample(range(1, 60), 8)), 60]
    candidates = [range(start, end) for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    candidates += [range(start, min(start + chance.randint(1, 20), 60)) for start in chance.sample(range(60), 15)]
    chance.shuffle(candidates)
    assert sorted(member for index in cover(candidates) for member in candidates[index]) == list(range(60))


@pytest.mark.parametrize(
    ("cores", "memory_bytes", "sizes"),
    [(2, 10**4, [8]), (16, 10**4, [8]), (16, 300, [1] * 8), (2, 170, [1] * 8)],
)
def test_files_are_forked_in_few_units_unless_memory_is_the_limit(cores, memory_bytes, sizes):
    recipe = Recipe("files", "", Kind.CUDA_FILE, (), ())
    whole = Unit(tuple(Item(f"f{n}", recipe, "", n, f"f{n}.cu") for n in range(8)), forks=True)
    alone = Cost(80, 10, 100, 0)
    group = Group.of(whole, lambda unit: forked_cost([alone] * 8) if unit.is_forked else alone)
    units = pack([group], Capacity(cores, memory_bytes))
    assert [len(unit.members) for unit in units] == sizes
    assert not any(unit.is_fused for unit in units)


def unfile_digests(*families):
    """Each family is its files and its guess."""
    groups = made_up_groups([(files, cost, 0) for files, cost in families])
    return [replace(g, members=tuple(m._replace(source=f"{m.name}.cu") for m in g.members)) for g in groups]


def sizes_of(units, family):
    return [len(unit.members) for unit in units if unit.recipe == family]


def test_unfile_digests_are_spread_over_the_cores_where_that_costs_little():
    groups = unfile_digests((4, Weight.LIGHT.value), *[(1, Weight.LIGHT.value)] * 80)
    assert sizes_of(pack(groups, Capacity(2, 20 * GIB)), 0) == [2, 2]


def test_an_unknown_family_is_one_unit_beside_enough_other_work_and_dear_files_are_not():
    family, dear, single = (replace(Weight.TORCH_AND_CUTLASS.value, instance_seconds=each) for each in (8, 100, 20))
    groups = unfile_digests((40, family), (4, dear), *[(40, family)] * 5, *[(1, single)] * 50)
    units = pack(groups, Capacity(16, 110 * GIB))
    assert (sizes_of(units, 0), sizes_of(units, 1)) == ([40], [1] * 4)


def test_a_family_that_outlasts_its_first_units_begins_with_small_ones():
    units = pack(unfile_digests((450, Weight.TORCH_AND_CUTLASS.value)), Capacity(4, 100 * GIB))
    assert max(sizes_of(units, 0)) == 8


@pytest.mark.parametrize("seed", range(30))
def test_no_unit_of_unfile_digests_is_planned_to_outlast_the_build(seed):
    chance = random.Random(seed)
    groups = unfile_digests(*((len(group.members), group.cost) for group in random_groups(chance)))
    cores = chance.randint(1, 32)
    units = pack(groups, Capacity(cores, 1000 * GIB))
    seconds = {unit: groups[unit.recipe].cost.demand(len(unit.members)).seconds for unit in units}
    one_more = max(group.cost.demand(1).seconds for group in groups)
    assert all(seconds[unit] <= sum(seconds.values()) / cores + one_more for unit in units)


@pytest.mark.parametrize(
    ("text", "instances"),
    [
        ("", 1),
        ("float* p = x.data_ptr<float>(); auto n = static_cast<int>(y); // run<1>(x); run<2>(x);", 1),
        ("template void f<1>(int);\ntemplate\n  void f<2>(int);\ntemplate <int N> void g();", 2),
        ("if (a) run<64, true>(x); else k<128, false><<<1, 1>>>(x); run<64,true>(y);", 2**0.7),
        ("auto f = [&](auto a) { g(a); }; auto h = [&](auto b) { f(b); f(1); f(2); }; h(1); h(2);", 6**0.7),
    ],
)
def test_instances_are_counted_in_a_files_own_text(text, instances):
    assert read_own_text(text).instances == pytest.approx(instances)
