"""Protobuf reads an absent `max_batch_size` as 0, but only an absent one may be filled in."""

import pytest

from batchline.core.config import ModelConfig
from batchline.repository.model_folder import read_model_folder
from batchline.workers.backends.signature import GraphTensor, completed

ROWS = GraphTensor("FP32", (-1, 3))
UNBATCHED, BATCHED = (0, (-1, 3), False), (4, (3,), True)


@pytest.mark.parametrize(
    ("files", "override", "expected"),
    [
        ({"config.pbtxt": 'backend: "onnxruntime" max_batch_size: 0'}, None, UNBATCHED),
        ({"config.yaml": "max_batch_size: 0"}, None, UNBATCHED),
        ({"config.pbtxt": "max_batch_size: 0", "config.yaml": "name: m"}, None, UNBATCHED),
        (
            {"config.pbtxt": "max_batch_size: 8", "config.yaml": "max_batch_size: 0"},
            None,
            UNBATCHED,
        ),
        ({}, '{"max_batch_size": 0}', UNBATCHED),
        ({}, '{"maxBatchSize": 0}', UNBATCHED),
        ({"config.pbtxt": "max_batch_size: 0"}, '{"name": "m"}', BATCHED),
        ({"config.pbtxt": '# max_batch_size: 0\nname: "m"'}, None, BATCHED),
        ({}, None, BATCHED),
    ],
)
def test_a_graph_batches_unless_the_size_is_written_as_0(tmp_path, files, override, expected):
    (tmp_path / "m" / "1").mkdir(parents=True)
    for name, text in (files | {"1/model.onnx": ""}).items():
        (tmp_path / "m" / name).write_text(text)
    folder = read_model_folder(tmp_path / "m", override)
    folder.complete(completed(ModelConfig(folder.document, (1,)), {"X": ROWS}, {"Y": ROWS}))
    config = folder.config
    assert (config.max_batch_size, config.inputs["X"].dims, config.batching.merges) == expected
