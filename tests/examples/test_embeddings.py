import asyncio
import re
import subprocess
import sys

import numpy as np
import pytest

import batchline
from support import ROOT, eventually
from support.examples import download

EXAMPLE = ROOT / "examples" / "embeddings"
REPOSITORY = EXAMPLE / "models"
SENTENCES = (EXAMPLE / "sentences.txt").read_text().splitlines()
STEPS = ("tokenize", "minilm", "pool")

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def expected():
    """From plain onnxruntime, one sentence at a time and with no padding."""
    download(EXAMPLE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime
        import tokenizers

        session = onnxruntime.InferenceSession(str(REPOSITORY / "minilm/1/model.onnx"))
    tokenizer = tokenizers.Tokenizer.from_file(str(REPOSITORY / "tokenize/1/tokenizer.json"))
    compiled, vectors = tokenizer.compile(), []
    for sentence in SENTENCES:
        ids = np.array([compiled.encode(sentence, padding=None).ids], np.int64)
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        vectors.append(mean / np.linalg.norm(mean))
    return np.stack(vectors)


def embed_all(url):
    async def main():
        async with batchline.AsyncClient(url) as client:
            calls = (client.infer("embed", {"TEXT": [sentence]}) for sentence in SENTENCES)
            return np.concatenate([r["EMBEDDING"] for r in await asyncio.gather(*calls)])

    return asyncio.run(main())


def test_the_ensemble_matches_plain_onnxruntime(site, expected):
    server = site.start("serve", REPOSITORY, "--gateway=0", forked=True).ready()
    assert np.abs(embed_all(server.url) - expected).max() < 1e-4
    with batchline.Client(server.url) as client:
        together = client.infer("embed", {"TEXT": SENTENCES[:32]})["EMBEDDING"]
    assert np.abs(together - expected[:32]).max() < 1e-4


def test_two_workers_a_step_and_two_coordinators_all_get_work(site, expected):
    workers = [site.worker("--model", name, repository=REPOSITORY) for name in STEPS * 2]
    coordinators = [site.coordinator(), site.coordinator()]
    for role in workers + coordinators:
        role.ready()
    eventually(lambda: all(r.output.count("takes steps") == 6 for r in coordinators))
    for _ in range(3):
        assert np.abs(embed_all(site.url) - expected).max() < 1e-4
    for sentence, vector in zip(SENTENCES[:12], expected, strict=False):
        answer = site.client.infer("embed", {"TEXT": [sentence]})["EMBEDDING"]
        assert np.abs(answer - vector).max() < 1e-4

    counts = []
    for role in coordinators + workers:
        assert role.stop() == 0
        counts.append(int(re.search(r"(?:answered|ran) (\d+) requests", role.output)[1]))
    print(counts)
    assert min(counts) > 0
    total = 3 * len(SENTENCES) + 12
    assert [sum(counts[:2]), *(sum(counts[2 + step :: 3]) for step in range(3))] == [total] * 4


def test_the_demo_finds_the_cats_and_shows_batches(expected):
    output = subprocess.check_output([sys.executable, EXAMPLE / "demo.py"], text=True)
    assert re.findall(r"0\.\d\d  (.*)", output)[:2] == [SENTENCES[2], SENTENCES[0]]
    sizes = list(map(int, re.search(r"minilm +(.*)", output)[1].split()))
    assert sum(sizes) == len(SENTENCES) + 1
    assert max(sizes) > 1
