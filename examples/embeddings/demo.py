"""Serves the `embed` ensemble, embeds some sentences all at once, and searches them."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import redis
from download import MODELS, download

import batchline

SENTENCES = (Path(__file__).parent / "sentences.txt").read_text().splitlines()


async def search(url: str, query: str) -> None:
    async with batchline.AsyncClient(url) as client:

        async def embed(text: str) -> np.ndarray:
            return (await client.infer("embed", {"TEXT": [text]}, timeout=60))["EMBEDDING"][0]

        started = time.perf_counter()
        vectors = np.stack(await asyncio.gather(*map(embed, SENTENCES)))
        elapsed_s = time.perf_counter() - started
        print(f"\nEmbedded {len(SENTENCES)} sentences, one a request, in {elapsed_s:.2f} s.")
        print("The model reads the first 256 tokens of a text, about 200 words, and no more.")
        similarities = vectors @ await embed(query)
    print(f"\nNearest to {query!r}:")
    for index in np.argsort(-similarities)[:3]:
        print(f"  {similarities[index]:.2f}  {SENTENCES[index]}")


def show_batches(url: str) -> None:
    """From the statistics that instances keep in Redis; see docs/wire-format.md."""
    time.sleep(1)  # They are written a moment after each batch.
    print("\nBatch sizes that formed:")
    with redis.Redis.from_url(url, decode_responses=True) as connection:
        for model in ("tokenize", "minilm", "pool"):
            key, sizes = f"{{batchline:{model}:0}}:statistics", []
            for name, count in connection.hgetall(key).items():
                if "batches" in name:
                    sizes += [int(name.rpartition(":")[2])] * int(count)
            print(f"  {model:9}", *sorted(sizes, reverse=True))
    print()


def main() -> None:
    os.environ.pop("BATCHLINE_REDIS", None)  # Or the demo's models would join that fleet.
    query = " ".join(sys.argv[1:]) or "a sleepy cat"
    download()
    command = [sys.executable, "-m", "batchline", "serve", str(MODELS.resolve()), "--gateway=0"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, cwd=scratch, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            if not (ready := server.stdout.readline().split()):
                sys.exit("The server did not start.")
            asyncio.run(search(ready[1], query))
            show_batches(ready[1])
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
