"""The model repository that both servers load, and the answers that they must give."""

import shutil
from dataclasses import dataclass
from pathlib import Path

_MODEL = Path(__file__).parent / "models" / "add_one.py"

_TENSORS = """
max_batch_size: 32
input [ { name: "X" data_type: TYPE_FP32 dims: [ 16 ] } ]
output [ { name: "Y" data_type: TYPE_FP32 dims: [ 16 ] } ]
"""


@dataclass(frozen=True)
class Workload:
    model: str
    #: The right answer is the input plus this.
    added: int


WORKLOADS = {"tiny": Workload("tiny", 1), "chain": Workload("chain", 3)}


def write_repository(root: Path, queue_delay_us: int) -> None:
    """`tiny`, and `chain`, an ensemble of three models like it."""
    links = ("link1", "link2", "link3")
    for name in ("tiny", *links):
        (root / name / "1").mkdir(parents=True)
        shutil.copy(_MODEL, root / name / "1" / "model.py")
        (root / name / "config.pbtxt").write_text(
            f'backend: "python"{_TENSORS}'
            f"dynamic_batching {{ max_queue_delay_microseconds: {queue_delay_us} }}\n"
            "instance_group [ { count: 1 kind: KIND_CPU } ]\n"
        )
    tensors = ("X", "first", "second", "Y")
    steps = "".join(
        f'  step {{ model_name: "{name}" model_version: -1\n'
        f'    input_map {{ key: "X" value: "{tensors[index]}" }}\n'
        f'    output_map {{ key: "Y" value: "{tensors[index + 1]}" }} }}\n'
        for index, name in enumerate(links)
    )
    (root / "chain" / "1").mkdir(parents=True)
    (root / "chain" / "config.pbtxt").write_text(
        f'platform: "ensemble"{_TENSORS}ensemble_scheduling {{\n{steps}}}\n'
    )
