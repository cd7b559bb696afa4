"""Serves the `classify` ensemble and labels the image files given, or else the sample photos."""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from download import MODELS, download

import batchline

PHOTOS = sorted((Path(__file__).parent / "photos").glob("*.jpg"))
IN_FLIGHT = 32  # Enough to fill batches, without reading every file into memory at once.


async def classify(url: str, paths: list[Path]) -> bool:
    """Prints a line for each file, and says whether all of them could be classified."""
    room = asyncio.Semaphore(IN_FLIGHT)
    async with batchline.AsyncClient(url) as client:

        async def describe(path: Path) -> tuple[bool, str]:
            try:
                async with room:
                    image = await asyncio.to_thread(path.read_bytes)
                    response = await client.infer("classify", {"IMAGE": [image]}, timeout=60)
            except (OSError, batchline.InvalidRequest) as error:
                return False, f"{path.name}: {error}"
            best = zip(response["LABELS"][0, :3], response["PROBABILITIES"][0, :3], strict=True)
            return True, f"{path.name}: " + ", ".join(f"{n.decode()} {p:.1%}" for n, p in best)

        successes, lines = zip(*await asyncio.gather(*map(describe, paths)), strict=True)
    print("", *lines, "", sep="\n")
    return all(successes)


def main() -> None:
    os.environ.pop("BATCHLINE_REDIS", None)  # Or the demo's models would join that fleet.
    paths = [Path(argument) for argument in sys.argv[1:]] or PHOTOS
    download()
    command = [sys.executable, "-m", "batchline", "serve", str(MODELS.resolve()), "--gateway=0"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, cwd=scratch, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            if not (ready := server.stdout.readline().split()):
                sys.exit("The server did not start.")
            if not asyncio.run(classify(ready[1], paths)):
                sys.exit(1)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
