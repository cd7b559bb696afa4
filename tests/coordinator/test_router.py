from batchline.coordinator.router import Routed, Router


def routing(*peers, credit=4, is_wanted=lambda owner: True):
    router = Router(is_wanted)
    router.set_alive(set(peers))
    for name in peers:
        router.offer(name, "m", 2, True, 2, credit)
    return router


def add(router, owners, version=None, rows=1):
    for owner in owners:
        router.add(Routed(owner, "m", version, None, rows, 0.0))


def owners(assigned):
    return {peer: "".join(step.owner for step in steps) for peer, steps in assigned.items()}


def test_steps_go_out_a_batch_at_a_time_until_the_credit_is_spent():
    router = routing("p", "q")
    add(router, "abcdefghi")
    assigned = router.assign()
    assert (owners(assigned), router.waiting("m")) == ({"p": "abef", "q": "cdgh"}, 1)
    assert router.finish("q", assigned["q"][0].id).owner == "c"
    assert owners(router.assign()) == {"q": "i"}


def test_credit_counts_rows():
    router = routing("p")
    add(router, "abc", rows=2)
    assert owners(router.assign()) == {"p": "ab"}


def test_idle_instances_take_turns():
    router, turns = routing("p", "q"), []
    for owner in "abcd":
        add(router, owner)
        [(peer, [step])] = router.assign().items()
        router.finish(peer, step.id)
        turns.append(peer)
    assert turns == ["p", "q", "p", "q"]


def test_a_pinned_step_waits_for_its_version_and_holds_up_no_other():
    router = routing("new")
    add(router, "a", version=1)
    add(router, "b")
    assert owners(router.assign()) == {"new": "b"}
    router.set_alive({"new", "old"})
    router.offer("old", "m", 1, False, 2, 4)
    add(router, "c")
    assert owners(router.assign()) == {"old": "a", "new": "c"}


def test_an_instance_without_a_lease_or_without_credit_gets_nothing():
    router = routing("draining", credit=0)
    router.offer("stranger", "m", 2, True, 2, 4)
    add(router, "a")
    assert router.assign() == {}


def test_a_dead_instances_steps_are_retried_one_at_a_time_and_its_late_results_ignored():
    router = routing("p", "q")
    add(router, "ab")
    old_id = router.assign()["p"][0].id
    router.retry(router.set_alive({"q"}))
    [retried] = router.assign()["q"]
    assert (retried.owner, retried.attempt) == ("a", 2)
    assert router.finish("p", old_id) is router.finish("q", old_id) is None
    router.finish("q", retried.id)
    assert owners(router.assign()) == {"q": "b"}


def test_the_steps_of_an_instance_that_says_goodbye_are_not_blamed():
    router = routing("p", "q")
    add(router, "ab")
    router.assign()
    router.remove("p")
    assert [(step.owner, step.attempt) for step in router.assign()["q"]] == [("a", 1), ("b", 1)]


def test_steps_that_nobody_wants_any_more_are_not_sent():
    router = routing("p", is_wanted=lambda owner: owner != "b")
    add(router, "abc")
    assert owners(router.assign()) == {"p": "ac"}
