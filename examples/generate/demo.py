"""Serves the model, asks it a question with OpenAI's client, and prints the answer as it comes."""

import os
import subprocess
import sys
import tempfile

import openai
from download import MODELS, download

QUESTION = "What is the capital of France?"


def chat(address: str, question: str) -> None:
    with openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused") as client:
        messages = [{"role": "user", "content": question}]
        for chunk in client.chat.completions.create(
            model="generate", messages=messages, temperature=0, max_tokens=200, stream=True
        ):
            print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


def main() -> None:
    os.environ.pop("BATCHLINE_REDIS", None)  # Or the demo's models would join that fleet.
    download()
    command = [sys.executable, "-m", "batchline", "serve", str(MODELS.resolve())]
    command += [f"--{protocol}-port=0" for protocol in ("http", "grpc", "metrics")]
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, cwd=scratch, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            addresses = (line.split()[1] for line in server.stdout if line.startswith("http "))
            if not (address := next(addresses, None)):
                sys.exit("The server did not start.")
            chat(address, " ".join(sys.argv[1:]) or QUESTION)
        except openai.BadRequestError as error:
            sys.exit(error.message)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
