"""The searches alone, against rules that stand for a compiler."""

import math

import pytest

from validator.engines.facts import BuildOptions, ShapeRange
from validator.repair.clock import Clock
from validator.repair.inner_tensors import InnerTensor
from validator.repair.locate import first_failing
from validator.repair.patch import Change
from validator.repair.search import NARROWING_BUILDS, Search, acceptable_error, alternatives

KINDS = ("Norm", "MatMul", "Add", "Reshape", "Softmax")
TENSORS = [
    InnerTensor(f"{kind}{block}", kind, (("Conv",), ("MatMul",))[block % 2], row_bytes=1000 - block)
    for block in range(40)
    for kind in KINDS
]
OPTIONS = BuildOptions({"x": ShapeRange((1, 5), (4, 5), (8, 5))})


def search(rule, width, others=()):
    builds = set()

    def heals(changes):
        builds.update(changes)
        return [rule({inner.name for inner in change.marks}, change) for change in changes]

    found = Search(heals, width, lambda _: None).run(TENSORS, others)
    assert all(heals(found))
    return found, len(builds)


def names(change):
    return {inner.name for inner in change.marks}


@pytest.mark.parametrize("width", [1, 2, 8])
@pytest.mark.parametrize("needed", [{"Add0"}, {"Softmax39"}, {"Reshape17"}, {"Norm2", "Norm36"}])
def test_it_narrows_to_exactly_the_tensors_that_are_needed(needed, width):
    found, builds = search(lambda marks, _: needed <= marks, width)
    assert [(names(change), change.slim) for change in found] == [(needed, False), (needed, True)]
    assert builds <= len(KINDS) + NARROWING_BUILDS + 1


def test_faults_that_need_different_kinds_are_healed_together():
    found, _ = search(lambda marks, _: {"Add3", "Norm8"} <= marks, 1)
    assert {inner.kind for inner in found[0].marks} == {"Add", "Norm"}
    assert len(found[0].marks) <= 10


def test_of_tensors_that_each_heal_it_keeps_one():
    found, _ = search(lambda marks, _: bool(marks & {"Add1", "Add21", "Add39"}), 8)
    assert len(found[0].marks) == 1


def test_a_fault_in_every_other_block_costs_a_bounded_number_of_builds():
    needed = {f"Norm{block}" for block in range(0, 40, 2)}
    found, builds = search(lambda marks, change: needed <= marks and not change.slim, 8)
    assert [names(change) for change in found] == [needed]
    assert builds <= len(KINDS) + NARROWING_BUILDS + 1


def test_builder_settings_come_after_outputs_and_before_precision():
    others = alternatives(OPTIONS, 8, weakly_typed=False, has_halves=True)
    found, _ = search(lambda _, change: change.widened or change.options(OPTIONS).profile["x"].opt == (1, 5), 1, others)
    assert list(map(str, found)) == ["optimise for batch 1"]
    assert search(lambda *_: False, 1, others)[0] == []


@pytest.mark.parametrize(
    ("wrong", "batches"),
    [((6,), [(1, 4, 5), (6, 6, 6), (7, 7, 8)]), ((3, 8), [(1, 2, 2), (3, 4, 8)]), ((1, 8), None), ((), None)],
)
def test_the_wrong_sizes_get_a_profile_that_no_other_overlaps(wrong, batches):
    built = (change.options(OPTIONS) for change in alternatives(OPTIONS, 8, False, False, wrong)[0])
    divided = next((options.profiles for options in built if options.profiles[1:]), None)
    assert divided == (batches and [{"x": tuple((size, 5) for size in sizes)} for sizes in batches])


def test_an_engine_of_fixed_batch_gets_no_second_profile():
    options = BuildOptions({"x": ShapeRange((8, 5), (8, 5), (8, 9))})
    assert not any(change.options(options).batch_ranges for change in alternatives(options, 8, False, False, (8,))[0])


def test_no_alternative_repeats_the_users_own_build():
    options = BuildOptions({"x": ShapeRange((1, 5), (8, 5), (8, 5))}, ("fp16",), strongly_typed=True, tf32=False)
    changes = [change for group in alternatives(options, 8, True, False) for change in group]
    assert Change(widened=True) in changes
    assert all(change.options(options) != options for change in changes)


def test_an_engine_that_passes_with_far_more_error_than_another_is_not_repaired():
    assert 0.0007 < acceptable_error([0.0052, 0.0012, 0.00062]) < 0.001
    assert acceptable_error([0.0, 0.0004]) > 0.0004


def bisect(count, rule, block=10**6):
    asked = []

    def fails(cuts):
        asked.extend(cuts)
        return list(map(rule, cuts))

    found = first_failing([cut % block for cut in range(count)], fails)
    assert len(asked) == len(set(asked))
    return found, len(asked)


@pytest.mark.parametrize("count", [0, 1, 2, 7, 500])
def test_bisection_finds_any_first_failure_in_about_log2_builds(count):
    for first in range(count + 1):
        found, builds = bisect(count, lambda cut, first=first: cut >= first)
        assert found == first
        assert builds <= 2 * math.log2(count + 1) + 1


def test_cuts_that_hide_the_fault_do_not_mislead_bisection():
    assert bisect(500, lambda cut: cut >= 40 and not 200 <= cut < 400)[0] == 40
    assert bisect(500, lambda cut: cut >= 40 and cut != 249)[0] == 40
    assert bisect(500, lambda cut: 90 <= cut < 140)[0] == 90


def test_a_fault_that_shows_only_at_one_place_in_each_block_is_followed_to_the_first_block():
    found, builds = bisect(400, lambda cut: cut >= 385 or 35 <= cut % 50 < 40, block=50)
    assert found == 35
    assert builds <= 3 * math.log2(400)


def test_the_search_stops_before_the_work_that_finishes_it():
    clock = Clock(1000)
    clock.reserve(10**6)
    assert not clock.search_is_over()
    clock.interrupt()
    assert (clock.search_is_over(), clock.all_is_over()) == (True, False)
    clock.interrupt()
    assert clock.all_is_over()
