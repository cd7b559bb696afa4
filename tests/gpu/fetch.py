"""Fetches what `tests/gpu/run` needs on a machine with no network, into one folder to carry there.

Any Python with pip can run this, whichever one that machine has.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

try:
    import tomllib
except ImportError:  # Before Python 3.11.
    from pip._vendor import tomli as tomllib

ROOT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]

# The example's own weights take 90 MB, so these are the same model's in 8 bits.
FETCH_WEIGHTS = """
import shutil, sys
from download import SOURCE, hf_hub_download
for name, saved in ("onnx/model_quantized.onnx", "model.onnx"), ("tokenizer.json",) * 2:
    shutil.copyfile(hf_hub_download(SOURCE, name), f"{sys.argv[1]}/{saved}")
"""


def fetch_wheels(folder, python, machine):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    groups = project["dependency-groups"]
    # Pip would test a marker against this machine, and not the one that the wheels are for.
    wanted = [each.partition(";")[0] for each in project["project"]["dependencies"]]
    tokenizers = [each for each in groups["examples"] if re.match(r"tokenizers\b", each)]
    platforms = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(5, 29))]
    download = [*PIP, "download", "--only-binary=:all:", f"--python-version={python}"]
    download += [f"--platform={platform}_{machine}" for platform in platforms]
    with tempfile.TemporaryDirectory(dir=folder) as fresh:
        subprocess.run([*download, "--dest", fresh, *wanted, *groups["test-gpu"]], check=True)
        # What it depends on is only for downloading.
        subprocess.run([*download, "--dest", fresh, "--no-deps", *tokenizers], check=True)
        for earlier in folder.glob("*.whl"):
            earlier.unlink()
        for wheel in Path(fresh).glob("*.whl"):
            if not wheel.name.startswith("numpy-"):  # A machine that has CuPy has its own.
                wheel.rename(folder / wheel.name)


def fetch_weights(folder):
    with tempfile.TemporaryDirectory() as library:
        subprocess.run([*PIP, "install", "--target", library, "huggingface-hub"], check=True)
        paths = os.pathsep.join([library, str(ROOT / "examples" / "embeddings")])
        environment = dict(os.environ, PYTHONPATH=paths)
        subprocess.run([sys.executable, "-c", FETCH_WEIGHTS, folder], env=environment, check=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--python", default="3.12", help="the other machine's Python")
    parser.add_argument("--machine", default="x86_64", help="its processor, as `uname -m` names it")
    parser.add_argument("--no-weights", action="store_true", help="leave out the embedding model")
    options = parser.parse_args()
    folder = ROOT / ".wheels"
    folder.mkdir(exist_ok=True)
    try:
        fetch_wheels(folder, options.python, options.machine)
    except subprocess.CalledProcessError:
        sys.exit("The wheels could not be fetched; pip's message above says why.")
    if not options.no_weights:
        try:
            fetch_weights(folder)
        except subprocess.CalledProcessError:
            print("The embedding model could not be fetched, so its test will be skipped.")
    size = sum(path.stat().st_size for path in folder.iterdir())
    print(f"Carry {folder} along with the checkout. It holds {size / 2**20:.1f} MiB.")


if __name__ == "__main__":
    main()
