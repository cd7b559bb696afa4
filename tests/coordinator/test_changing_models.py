"""What a coordinator remembers of a step's model must not outlast a change to that model."""

from batchline.broker.queue.backlog import read_backlog
from batchline.coordinator.demand import Demand
from batchline.coordinator.scheduling.router import RoutedStep
from batchline.coordinator.scheduling.scheduler import EnsembleScheduler
from support import PATIENCE_S, eventually
from support.gateway import Http
from support.models import config_of, ensemble, step
from support.probe import probe

X = {"X": [[1]]}


def test_a_step_that_is_no_longer_stateful_stays_out_of_redis(site):
    site.write(m=probe(sequence_batching={}), e=ensemble(step("m", "X", "Y")))
    site.worker("--model-control-mode", "explicit", "--load-model", "e").ready()
    site.coordinator().ready()
    http = Http(site.gateway().ready())
    site.client.infer("e", X, sequence_id=1, sequence_start=True, sequence_end=True)

    site.write(m=probe())
    assert http.post("/v2/repository/models/e/load").status == 200
    eventually(lambda: site.client.infer("e", X), "the new configuration")

    def ever_queued():
        return site.redis.xinfo_stream(site.keys("m").intake)["entries-added"]

    before = ever_queued()
    assert [site.client.infer("e", X)["Y"].item() for _ in range(10)] == [2] * 10
    assert ever_queued() == before


def test_a_step_that_waits_goes_on_once_its_model_is_stateful(site):
    site.write(m=probe(), e=ensemble(step("m", "X", "Y")))
    site.worker().ready().stop()
    site.coordinator().ready()
    job = site.client.submit("e", X, sequence_id=1, sequence_start=True, sequence_end=True)
    eventually(lambda: job.status() == "running")
    site.write(m=probe(sequence_batching={}))
    site.worker().ready()
    assert job.result(PATIENCE_S)["Y"].item() == 2


def test_the_demand_for_a_model_is_withdrawn_after_its_last_ensemble_has_gone(site):
    scheduler = EnsembleScheduler()
    demand, config = Demand(site.broker, "c", scheduler), config_of()
    scheduler.router.add(RoutedStep(None, config.name, None, None, 1, 0.0))
    demand.exchange([config], 0.0)
    assert (read_backlog(site.broker, config.name).waiting, demand.has_published) == (1, True)

    scheduler.router.extract(lambda _: True)
    demand.exchange([], 10.0)
    assert (read_backlog(site.broker, config.name).waiting, demand.has_published) == (0, False)
