"""How many streams one instance works on at once."""

import pytest

from batchline.core.errors import ConfigError
from support import eventually, says
from support.models import ensemble, load, model, step, triton

DECOUPLED = {"max_batch_size": 0, "model_transaction_policy": {"decoupled": True}}

# Once the gate is open, it answers with how many requests it then had.
ENGINE = triton("""
def initialize(self, args):
    self.senders = []
    threading.Thread(target=self.run, daemon=True).start()

def execute(self, requests):
    self.gate = __import__("json").loads(requests[0].parameters())["gate"]
    self.senders.append(requests[0].get_response_sender())

def run(self):
    while not (self.senders and os.path.exists(self.gate)):
        time.sleep(0.01)
    y = pb.Tensor("Y", np.array([len(self.senders)], np.int32))
    while True:
        while self.senders:
            self.senders.pop().send(pb.InferenceResponse([y]), flags=1)
        time.sleep(0.01)
""")


@pytest.mark.parametrize(
    ("settings", "most"),
    [({}, 256), ({"max_streams": 3}, 3), ({"execution_timeout_seconds": 600}, 32)],
)
def test_an_engine_gets_many_requests_at_once_unless_told_otherwise(site, gate, settings, most):
    site.serve(m=(model(**DECOUPLED, batchline=settings), ENGINE))
    jobs = [
        site.client.submit("m", {"X": [1]}, parameters=gate.parameters) for _ in range(most + 20)
    ]
    eventually(lambda: jobs[most - 1].status() == "running", "the engine to be full")
    gate.open()
    assert {job.result()["Y"].item() for job in jobs} <= {most - 1, most}


@pytest.mark.parametrize("value", [0, 1025, "many"])
def test_a_number_that_is_out_of_range_is_refused(value):
    with pytest.raises(ConfigError) as caught:
        load(m=(model(**DECOUPLED, batchline={"max_streams": value}), ENGINE))
    says(caught.value, "batchline.max_streams", "from 1 to 1024")


def test_an_ensemble_is_told_to_leave_it_to_its_step():
    flow = ensemble(step("m", "X", "Y"), max_batch_size=0, batchline={"max_streams": 2})
    with pytest.raises(ConfigError, match="on the step's model"):
        load(m=(model(**DECOUPLED), ENGINE), e=flow)
