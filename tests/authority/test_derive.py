from itertools import permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capwrap.authority.derive import derive
from capwrap.authority.policy import Policy
from capwrap.authority.workflow import Forbid, Need, WorkflowState

ACTIONS = ("read", "write", "execute")
PATHS = ["/" + "/".join(parts) for depth in (1, 2, 3) for parts in product(["a", "ab"], repeat=depth)]
acts = st.tuples(st.sampled_from(ACTIONS), st.sampled_from(PATHS))
need_lists = st.lists(acts.map(lambda act: Need(*act)), max_size=8)
forbid_lists = st.lists(acts.map(lambda act: Forbid(*act)), max_size=3)
quick = settings(max_examples=100, deadline=None, derandomize=True)


def state(needs, forbids=()):
    return WorkflowState("repair", "T-1", "edit", tuple(needs), tuple(forbids))


def held(*needs, forbids=()):
    return {(each.action, each.resource) for each in derive(state(needs, forbids), 100).capabilities}


def beneath(path, tree):
    return f"{path}/".startswith(f"{tree}/")


def test_three_files_give_three_files_and_not_their_folder():
    files = [("read", f"/w/src/{name}.py") for name in "abc"]
    assert held(*(Need(*each) for each in files)) == set(files)


def test_a_state_that_needs_nothing_holds_nothing():
    assert held() == set()


@pytest.mark.parametrize("covered", [Need("read", "/w"), Need("write", "/w/a"), Need("write", "/w", count=1)])
def test_a_need_that_another_covers_adds_nothing(covered):
    derived = derive(state([Need("write", "/w"), covered]), 100)
    assert derived.capabilities == derive(state([Need("write", "/w")]), 100).capabilities


def test_a_bounded_need_covers_no_other():
    assert held(Need("write", "/w", count=1), Need("read", "/w/a")) == {("write", "/w"), ("read", "/w/a")}


def test_a_forbidden_write_leaves_the_read_that_it_included():
    assert held(Need("write", "/w/a"), forbids=[Forbid("write", "/w")]) == {("read", "/w/a")}
    assert held(Need("write", "/w/a"), forbids=[Forbid("read", "/w")]) == set()


def test_a_capability_is_bound_to_its_principal_task_and_state_and_may_not_be_delegated():
    derived = derive(state([Need("read", "/w")]), 100)
    [capability] = derived.capabilities
    assert (capability.principal, capability.expiry, capability.delegation) == ("repair", 100, "forbidden")
    assert (capability.constraints.task_id, capability.constraints.workflow_state) == ("T-1", "edit")
    assert capability.provenance == derived.provenance


@pytest.mark.parametrize(
    "change",
    [
        {"principal": "other"},
        {"task_id": "T-2"},
        {"name": "recon"},
        {"needs": (Need("write", "/w"),)},
        {"needs": (Need("read", "/w", count=1),)},
        {"forbids": (Forbid("read", "/w/a"),)},
    ],
)
def test_the_provenance_follows_the_state_and_not_the_clock(change):
    first = state([Need("read", "/w")])
    assert derive(first, 1).provenance == derive(first, 2).provenance
    assert derive(first, 1).provenance != derive(first._replace(**change), 1).provenance


@quick
@given(need_lists, forbid_lists, st.data())
def test_order_and_repeats_change_neither_the_set_nor_its_provenance(needs, forbids, data):
    first = derive(state(needs, forbids), 100)
    second = derive(state(data.draw(st.permutations(needs * 2)), forbids[::-1]), 100)
    assert (first.capabilities, first.provenance) == (second.capabilities, second.provenance)


@quick
@given(need_lists, forbid_lists)
def test_the_set_allows_exactly_what_is_needed_and_not_forbidden(needs, forbids):
    derived = derive(state(needs, forbids), 100)
    policy = Policy(derived.capabilities, derived.forbids)
    for action, path in product(ACTIONS, PATHS):
        needed = any(beneath(path, n.resource) and action in ("read", n.action) for n in needs)
        stopped = any(beneath(path, f.resource) and f.action in ("read", action) for f in forbids)
        assert policy.allows(action, path) == (needed and not stopped), (action, path)


@quick
@given(need_lists, forbid_lists)
def test_no_capability_covers_another(needs, forbids):
    for (action, path), (wider, tree) in permutations(held(*needs, forbids=forbids), 2):
        assert not (beneath(path, tree) and action in ("read", wider))
