from batchline.coordinator.scheduling.router import RoutedStep, Router


def test_a_step_never_goes_to_an_instance_that_is_waiting_for_it():
    router = Router()
    router.set_alive({"p", "q"})
    for name in "pq":
        router.offer(name, "m", 1, True, 2, 4)
    for owner, callers in zip("abcd", [(), ("p",), ("p",), ("p",)], strict=True):
        router.add(RoutedStep(owner, "m", None, None, 1, 0.0, callers=callers))
    assigned = {peer: [step.run for step in steps] for peer, steps in router.assign().items()}
    assert assigned == {"p": ["a"], "q": ["b", "c", "d"]}
