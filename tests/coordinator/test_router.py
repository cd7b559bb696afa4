from batchline.coordinator.scheduling.router import RoutedStep, Router


def routing(*peers, credit=4):
    router = Router()
    router.set_alive(set(peers))
    for name in peers:
        router.offer(name, "m", 2, True, 2, credit)
    return router


def add(router, owners, version=None, rows=1, rank=0):
    for owner in owners:
        router.add(RoutedStep(owner, "m", version, None, rows, 0.0, rank))


def finish(router, peer, step_id):
    step = router.find(peer, step_id)
    router.free(peer, step_id, finished=True)
    return step


def owners(assigned):
    return {peer: "".join(step.run for step in steps) for peer, steps in assigned.items()}


def test_steps_go_out_a_batch_at_a_time_until_the_credit_is_spent():
    router = routing("p", "q")
    add(router, "abcdefghi")
    assigned = router.assign()
    assert (owners(assigned), router.waiting("m", 0)) == ({"p": "abef", "q": "cdgh"}, 1)
    assert finish(router, "q", assigned["q"][0].id).run == "c"
    assert owners(router.assign()) == {"q": "i"}


def test_steps_go_by_the_queue_only_while_their_model_is_stateful():
    router = routing("p", credit=2)
    add(router, "abc")
    assert owners(router.assign()) == {"p": "ab"}
    router.queue_models = {"m"}
    add(router, "d")
    assert owners(router.assign()) == {"queue:m": "cd"}
    router.queue_models = set()
    add(router, "e")
    router.set_alive(())
    assert router.assign() == {}
    assert router.unserved() == {"m"}


def test_credit_counts_rows():
    router = routing("p")
    add(router, "abc", rows=2)
    assert owners(router.assign()) == {"p": "ab"}


def test_idle_instances_take_turns():
    router, turns = routing("p", "q"), []
    for owner in "abcd":
        add(router, owner)
        [(peer, [step])] = router.assign().items()
        finish(router, peer, step.id)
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
    lost = router.set_alive({"q"})
    for step in lost:
        step.suspect_id = step.id
    router.retry(lost)
    [retried] = router.assign()["q"]
    assert (retried.run, retried.suspect_id) == ("a", old_id)
    assert finish(router, "p", old_id) is finish(router, "q", old_id) is None
    finish(router, "q", retried.id)
    assert owners(router.assign()) == {"q": "b"}


def test_the_steps_of_an_instance_that_says_goodbye_are_not_blamed():
    router = routing("p", "q")
    add(router, "ab")
    router.assign()
    router.retry(router.remove("p"))
    assert [(step.run, step.suspect_id) for step in router.assign()["q"]] == [("a", 0), ("b", 0)]


def test_steps_that_nobody_wants_any_more_are_not_sent():
    router = routing("p")
    add(router, "abc")
    router.extract(lambda step: step.run == "b")
    assert owners(router.assign()) == {"p": "ac"}


def test_better_ranks_go_first():
    router = routing("p", credit=2)
    add(router, "ab", rank=4)
    add(router, "c", rank=2)
    assert (router.waiting("m", 2), router.waiting("m", 4)) == (1, 3)
    assert owners(router.assign()) == {"p": "ca"}


def test_a_step_that_streams_holds_no_credit():
    router = routing("p", credit=1)
    add(router, "ab")
    [first] = router.assign()["p"]
    router.free("p", first.id, finished=False)
    assert (owners(router.assign()), router.find("p", first.id)) == ({"p": "b"}, first)


def test_demand_counts_what_an_instance_has_beyond_the_batch_that_it_runs():
    router = routing("p")
    add(router, "abcdef", rank=2)
    router.assign()
    assert router.demand("m") == {"1": 4, "rows": 4}


def test_tenants_take_turns_by_their_weights():
    router = routing("p", credit=9)
    for names, weight in (("abcdef", 2), ("XYZ", 1)):
        for owner in names:
            router.add(RoutedStep(owner, "m", None, None, 1, 0.0, tenant=names, weight=weight))
    assert router.tenants(["m"]) == {"abcdef", "XYZ"}
    assert owners(router.assign()) == {"p": "aXbcYdeZf"}
