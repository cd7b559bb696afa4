"""The embedding example end to end, with no download."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from batchline.repository.gpus import usable_gpus
from support import ROOT
from support.moved import bytes_moved

EXAMPLE = ROOT / "examples" / "embeddings"
SENTENCES = (EXAMPLE / "sentences.txt").read_text().splitlines()
FETCHED = Path(os.environ.get("WHEELS", ROOT / ".wheels"))


def copy_example(repository):
    """With the weights that `make demo` has downloaded, or else those from fetch.py."""
    weights = shutil.ignore_patterns("model.onnx", "tokenizer.json")
    shutil.copytree(EXAMPLE / "models", repository, ignore=weights, copy_function=shutil.copyfile)
    for place in map(Path, ["minilm/1/model.onnx", "tokenize/1/tokenizer.json"]):
        found = [p for p in (EXAMPLE / "models" / place, FETCHED / place.name) if p.exists()]
        if not found:
            pytest.skip(f"{place.name} is not here; `python3 tests/gpu/fetch.py` fetches it")
        (repository / place).parent.mkdir(exist_ok=True)
        (repository / place).symlink_to(found[0])


@pytest.mark.parametrize("kind", ["CPU", "GPU"])
def test_the_ensemble_finds_the_cats(site, kind):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("tokenizers", minversion="1")
    if kind == "GPU" and not (gpus := usable_gpus("onnxruntime")).number:
        pytest.skip(gpus.reason)
    copy_example(site.repository)
    with (site.repository / "minilm/config.yaml").open("a") as config:
        print(f"instance_group: [{{kind: {kind}}}]", file=config)
    site.serve()
    texts = [*SENTENCES, "a sleepy cat"]
    with bytes_moved(site, minilm=len(texts)) as moved:
        jobs = list(site.client.submit_many("embed", ((None, {"TEXT": [t]}) for t in texts)))
        vectors = np.concatenate([job.result()["EMBEDDING"] for job in jobs])
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-4)
    assert set(np.argsort(vectors[:-1] @ vectors[-1])[-2:]) == {0, 2}
    assert ("host_to_device_bytes" in moved) == (kind == "GPU")
