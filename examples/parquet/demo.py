"""Embeds a Parquet file in a bucket into another, with its ids. The models are in the bucket too.

    python examples/parquet/demo.py s3://BUCKET/PREFIX

It writes only below that prefix. With no URL, a temporary folder stands in for the bucket.
Kill it at any point and start it again with the same URL, and it carries on.
"""

import io
import itertools
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchline.storage.store import Store

EMBEDDINGS = Path(__file__).resolve().parents[1] / "embeddings"
SENTENCES = (EMBEDDINGS / "sentences.txt").read_text().splitlines()
ROWS = 1000
BATCHLINE = [sys.executable, "-m", "batchline"]


def upload(store: Store) -> None:
    """What you would have in the bucket already: a model repository, and a table."""
    runpy.run_path(str(EMBEDDINGS / "download.py"))["download"]()
    present = {found.name for found in store.list()}
    for path in (EMBEDDINGS / "models").rglob("*"):
        name = path.relative_to(EMBEDDINGS).as_posix()
        if path.is_file() and "__pycache__" not in name and name not in present:
            store.write(name, path.read_bytes())
    if "documents.parquet" not in present:
        texts = list(itertools.islice(itertools.cycle(SENTENCES), ROWS))
        table = pa.table({"id": [f"doc-{number:04}" for number in range(ROWS)], "body": texts})
        pq.write_table(table, file := io.BytesIO())
        store.write("documents.parquet", file.getvalue())


def run_arguments(store: Store) -> list[str]:
    source, out = store.url_of("documents.parquet"), store.url_of("vectors.parquet")
    return ["run", "embed", source, "--input", "TEXT=body", "--keep", "id", "-o", out]


def read_table(store: Store, name: str) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(store.read(name))).read()


def show(store: Store) -> None:
    documents, vectors = (read_table(store, f"{name}.parquet") for name in ("documents", "vectors"))
    print(f"\n{vectors.schema}\n")
    bodies = dict(zip(documents["id"].to_pylist(), documents["body"].to_pylist(), strict=True))
    ids = vectors["id"].to_pylist()
    matrix = np.stack(vectors["EMBEDDING"].to_numpy())[: len(SENTENCES)]
    print(f"Nearest to {ids[0]}, {bodies[ids[0]]!r}:")
    similarities = matrix @ matrix[0]
    for index in np.argsort(-similarities)[1:4]:
        print(f"  {similarities[index]:.2f}  {ids[index]}  {bodies[ids[index]]}")


def main() -> None:
    os.environ.pop("BATCHLINE_REDIS", None)  # Or the demo's models would join that fleet.
    with tempfile.TemporaryDirectory() as scratch:
        store = Store(sys.argv[1] if len(sys.argv) > 1 else scratch)
        upload(store)
        serve = [*BATCHLINE, "serve", store.url_of("models"), "--gateway=0"]
        with subprocess.Popen(serve, cwd=scratch, stdout=subprocess.PIPE, text=True) as server:
            try:
                if not (ready := server.stdout.readline().split()):
                    sys.exit("The server did not start.")
                print("\nbatchline", *run_arguments(store), flush=True)
                subprocess.run([*BATCHLINE, *run_arguments(store), "--redis", ready[1]], check=True)
            finally:
                server.terminate()
        show(store)


if __name__ == "__main__":
    main()
