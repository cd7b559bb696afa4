"""Serves the `generate` ensemble and prints its continuation of a prompt as the text arrives."""

import subprocess
import sys
import tempfile

from download import MODELS, download

import batchline

PROMPT = "The history of the city begins"
MAX_TOKENS = 23  # A small model that always takes the likeliest token soon repeats itself.


def continue_text(url: str, prompt: str) -> None:
    inputs = {"PROMPT": [prompt], "MAX_TOKENS": [MAX_TOKENS]}
    with batchline.Client(url) as client, client.stream("generate", inputs) as responses:
        print(f"\n{prompt}", end="", flush=True)
        for response in responses:
            print(response["TEXT"][0].decode(), end="", flush=True)
    print("\n")


def main() -> None:
    prompt = " ".join(sys.argv[1:]) or PROMPT
    download()
    command = [sys.executable, "-m", "batchline", "serve", str(MODELS.resolve()), "--gateway=0"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, cwd=scratch, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            if not (ready := server.stdout.readline().split()):
                sys.exit("The server did not start.")
            continue_text(ready[1], prompt)
        except batchline.InvalidRequest as error:
            sys.exit(f"\n{error}")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
