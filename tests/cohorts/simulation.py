"""A coordinator and its instances in one process. Chance decides what happens next.

The schedulers, backends and codecs are the real ones. The queue, the links and the clock are not.
"""

import itertools
import math
from collections import Counter, defaultdict
from unittest import mock

from batchline import Cancelled
from batchline.broker.keys import entry_at
from batchline.broker.queue import commit_calls
from batchline.broker.queue.cohorts import as_cohorts, replies
from batchline.broker.queue.entries import read_delivery
from batchline.client.entries import shared_request
from batchline.coordinator.scheduling.plan import Ensemble
from batchline.coordinator.scheduling.root import Root
from batchline.coordinator.scheduling.scheduler import EnsembleScheduler
from batchline.core import cohorts, wire
from batchline.core.tensor import to_array
from batchline.transport import messages
from batchline.transport.steps import LinkSession, StepOrigin, StepRequest
from batchline.workers.runners import executor
from batchline.workers.runners.executor import Executor
from batchline.workers.scheduling.batcher import RunBatch
from batchline.workers.scheduling.scheduler import InstanceActions, InstanceScheduler
from batchline.workers.scheduling.task import Task

_encode, _decode = messages.encoder(), messages.decoder()


def over_a_link(message):
    return _decode(_encode(message))


class Instance:
    def __init__(self, name, backend, takes_cohorts, cancelled):
        self.name, self.config, self.executor = name, backend.config, Executor(backend)
        self.scheduler = InstanceScheduler(self.config, 1, {}, cancelled, lambda task: None)
        self.takes_cohorts = takes_cohorts and self.config.takes_cohorts
        self.link = LinkSession("coordinator")
        #: What is on its way in, and on its way out.
        self.steps, self.results = [], []


class Simulation:
    """`answers` has each request's responses by its key, and `seen` counts what was exercised."""

    def __init__(self, configs, backends, chance):
        self._configs, self._backends, self._chance = configs, backends, chance
        self.scheduler, self.instances = EnsembleScheduler(), {}
        self.answers, self.seen = defaultdict(list), Counter()
        self.cancelled, self.enqueued_s, self.started_s = set(), {}, {}
        self._now_ms, self._numbers = 1000, itertools.count()
        self._roots, self._stopped, self._payloads = [], set(), {}
        #: The requests of ensembles that have deadlines, which hold whatever instances do.
        self._due = []

    @property
    def now_s(self):
        return self._now_ms / 1000

    def start_instance(self, model, *, takes_cohorts=True):
        name = f"{model}-{next(self._numbers)}"
        new = Instance(name, self._backends[model], takes_cohorts, self._stopped)
        self.instances[name] = new
        self.scheduler.set_alive(self.instances)
        if not new.config.batching.merges and self._chance.random() < 0.8:
            for _ in range(10):  # It has been quick for a while.
                new.scheduler.measure([Task(new.config, None, None, {}, (), 1)], 0.0, self.now_s)
        self._offer(new)

    def replace_instance(self, instance):
        """It dies with all that it holds. It must have no requests from a queue."""
        del self.instances[instance.name]
        self.scheduler.peer_lost(instance.name)
        self.start_instance(instance.config.name, takes_cohorts=self._chance.random() < 0.8)
        self.seen["deaths"] += 1

    def submit(self, model, entries):
        """These are read together. Each entry is a list of requests that are alike."""
        deliveries, config = list(map(self._delivery, entries)), self._configs[model]
        if not config.is_ensemble:
            self._read(model, deliveries)
            return
        ensemble = Ensemble(config, self._configs)
        timed = [request for entry in entries for request in entry if request.timeout]
        self._due += [(each.key, self.enqueued_s[each.key] + each.timeout) for each in timed]
        for origin, request in as_cohorts(deliveries, in_order=False):
            members, first = request.members, origin.deliveries[0]
            deadline_s = cohorts.deadline_s(members) if members else first.deadline_s
            self._roots.append(Root(origin, config, deadline_s, self.now_s - first.enqueued_s))
            self.scheduler.admit(self._roots[-1], ensemble, request, self.now_s)

    def cancel(self, key):
        self.cancelled.add(key)
        for root in self._roots:
            if key in (tokens := root.ticket.tokens):
                self.scheduler.abort(root, Cancelled(), {tokens.index(key)})
                return
        self._tell_instances([key])

    def wait(self, milliseconds):
        self._now_ms += milliseconds

    def coordinate(self):
        self.scheduler.expire(self.now_s)
        actions = self.scheduler.decide(self.now_s)
        for name, steps in actions.steps.items():
            instance = self.instances[name]
            for step in steps:
                assert step.count == 1 or (instance.takes_cohorts and not step.suspect_id)
                self.seen["cohorts as steps"] += step.count > 1
            sent = [
                StepRequest(
                    s.id, s.suspect_id, s.ready_s, s.run.context.root.deadline_s, 0, None, s.request
                )
                for s in steps
            ]
            instance.steps += over_a_link(messages.Steps(sent)).steps
        for step in actions.cancels:
            self._tell_instances(each.key for each in step.request.members or [step.request])
        for root, result in actions.responses:
            self.seen["divided roots"] += root.count < root.ticket.count
            origin = root.ticket.part(root.first, root.first + root.count)
            self._publish(root.config, replies(origin, result, root.ticket.enqueued_s))
        assert all(self.answers[key] for key, due_s in self._due if due_s <= self.now_s)

    def work(self, instance):
        scheduler, now_s = instance.scheduler, self.now_s
        steps, instance.steps = instance.steps, []
        scheduler.enqueue(scheduler.accept_steps(instance.link, steps, now_s))
        if scheduler.needs_sweep:
            scheduler.sweep(now_s)
        if isinstance(due := scheduler.schedule(now_s), RunBatch):
            is_series = not instance.config.batching.merges
            rows = sum(task.rows // (task.count if is_series else 1) for task in due.items)
            assert rows <= instance.config.max_batch_size
            for member in [member for task in due.items for member in task.members()]:
                assert scheduler.reason_to_stop(member, now_s) is None
                self.started_s[member.request.key] = now_s
            # A series has time for all of its members, or for its first alone.
            with mock.patch.object(executor, "SERIES_S", self._chance.choice([0, math.inf])):
                flight = instance.executor.launch(due.items, now_s)
            results = instance.executor.finish(flight)
            for result in results if is_series else ():  # The real time would vary the run.
                result.cost = result.cost._replace(compute_seconds=0.0)
            scheduler.finish(flight.tasks, results, now_s)
            if flight.unstarted:
                scheduler.put_back(flight.unstarted)
                self.seen["series cut short"] += 1
            if is_series:
                self.seen["series answered whole"] += any(each.count > 1 for each in results)
                scheduler.measure(flight.tasks, self._chance.choice([0] * 9 + [0.006]), now_s)
                self._offer(instance)
        actions = scheduler.take_actions() or InstanceActions()
        for delivery, _ in actions.moves:
            self.seen["given back"] += delivery.count
            self._read(instance.config.name, list(map(self._own_entry, delivery.tokens)))
        for origin, result, _ in actions.outcomes:
            if isinstance(origin, StepOrigin):
                instance.results.append((origin.step_id, result))
            else:
                self._publish(instance.config, [(origin, result)])

    def report(self, instance):
        """Some of the instance's results reach the coordinator, in any order."""
        self._chance.shuffle(instance.results)
        most = self._chance.randint(1, 8)
        sent, instance.results = instance.results[:most], instance.results[most:]
        for step_id, result in over_a_link(messages.Results(sent)).results:
            self.scheduler.step_result(instance.name, step_id, result, self.now_s)

    def turn(self):
        """Gives the coordinator, or some of the instances, a turn."""
        if self._chance.random() < 0.4:
            self.coordinate()
        for instance in list(self.instances.values()):
            if (instance.steps or instance.scheduler.has_work) and self._chance.random() < 0.5:
                self.work(instance)
            if instance.results and self._chance.random() < 0.5:
                self.report(instance)

    def finish(self):
        for instance in self.instances.values():
            self.work(instance)  # For what it has given back on arrival.
        for _ in range(5000):
            self.turn()
            self.coordinate()
            self.wait(1)
            if not self.scheduler.in_flight and not any(map(_is_busy, self.instances.values())):
                break
        for instance in self.instances.values():
            self.work(instance)  # For what it has refused on arrival.
        self.coordinate()

    def _offer(self, instance):
        terms = instance.scheduler.capacity.batch_rows, instance.scheduler.capacity.credit_rows()
        self.scheduler.router.offer(
            instance.name, instance.config.name, 1, True, *terms, instance.takes_cohorts
        )

    def _read(self, model, deliveries):
        own = [each for each in self.instances.values() if each.config.name == model]
        scheduler = self._chance.choice(own).scheduler
        scheduler.enqueue(scheduler.accept_deliveries(deliveries, self.now_s))

    def _own_entry(self, key):
        """For a member of a shared entry that is given back."""
        entry = entry_at(self.enqueued_s[key]).encode()
        return read_delivery("queue", entry, {b"request": self._payloads[key]}, None)

    def _delivery(self, requests):
        self._payloads |= {each.key: wire.encode_request(each) for each in requests}
        self.wait(self._chance.choice([0, 0, 1]))
        number = next(self._numbers)
        request = shared_request(f"e{number}", requests) if len(requests) > 1 else requests[0]
        entry = f"{self._now_ms - 1}-{number}".encode()
        delivery = read_delivery("queue", entry, {b"request": wire.encode_request(request)}, None)
        self.enqueued_s |= dict.fromkeys(delivery.tokens, delivery.enqueued_s)
        return delivery

    def _tell_instances(self, keys):
        self._stopped.update(keys)
        for instance in self.instances.values():
            instance.scheduler.needs_sweep = True

    def _publish(self, config, each):
        for encoded in itertools.chain.from_iterable(commit_calls.split_into_calls(config, each)):
            self.seen["cohorts answered whole"] += encoded.result.count > 1
            for keys, _, result in map(wire.decode_responses, encoded.payloads):
                parts = cohorts.divide_result(result, range(len(keys) + 1))
                for key, own in zip(keys, parts, strict=True):
                    self.answers[key].append((own, self.now_s))


def _is_busy(instance):
    return instance.steps or instance.results or instance.scheduler.has_work


def plainly(result):
    """What a caller can see of a response, apart from its cost."""
    outputs = {name: (t.datatype, to_array(t).tolist()) for name, t in result.outputs.items()}
    return outputs, repr(result.error), result.parameters or None, result.version
