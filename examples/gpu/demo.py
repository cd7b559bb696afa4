"""CuPy preprocessing in front of a PyTorch model, on a GPU if there is one and else on the CPU.

It says how much of an image's edges are vertical and how much horizontal. Any arguments, such as
--cuda-ipc, go to `batchline serve`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import batchline


class Sobel(torch.nn.Module):
    """Its weights are known, so there is nothing to download."""

    def __init__(self):
        super().__init__()
        across = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]])
        self.register_buffer("kernels", torch.stack([across, across.T])[:, None])

    def forward(self, grey):
        strengths = torch.nn.functional.conv2d(grey, self.kernels).abs().sum(dim=(2, 3))
        return strengths / strengths.sum(dim=1, keepdim=True).clamp(min=1e-6)


def write_repository(root: Path) -> Path:
    shutil.copytree(Path(__file__).parent / "models", root)
    rows = {0: torch.export.Dim("rows", min=1, max=16)}
    program = torch.export.export(Sobel(), (torch.zeros(2, 1, 256, 256),), dynamic_shapes=[rows])
    (root / "sobel" / "1").mkdir()
    torch.export.save(program, root / "sobel" / "1" / "model.pt2")
    return root


def images() -> dict[str, np.ndarray]:
    y, x = np.mgrid[:512, :512]
    masks = {
        "fence": x // 32 % 2,
        "blinds": y // 32 % 2,
        "disc": np.hypot(x - 255.5, y - 255.5) < 200,
    }
    return {name: np.dstack([mask * 255] * 3).astype(np.uint8) for name, mask in masks.items()}


def main() -> None:
    os.environ.pop("BATCHLINE_REDIS", None)  # Or the demo's models would join that fleet.
    with tempfile.TemporaryDirectory() as scratch:
        models = write_repository(Path(scratch, "models"))
        command = [sys.executable, "-m", "batchline", "serve", models, "--gateway=0", *sys.argv[1:]]
        with subprocess.Popen(command, cwd=scratch, stdout=subprocess.PIPE, text=True) as server:
            try:
                if not (ready := server.stdout.readline().split()):
                    sys.exit("The server did not start.")
                with batchline.Client(ready[1]) as client:
                    for name, image in images().items():
                        response = client.infer("edges", {"IMAGE": image[None]}, timeout=60)
                        vertical, horizontal = response["SHARES"][0]
                        print(f"{name}: {vertical:.0%} vertical, {horizontal:.0%} horizontal")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
