"""Links the weights and the tokenizer, from Hugging Face's cache, into the model repository."""

from pathlib import Path

from huggingface_hub import hf_hub_download

SOURCE = "Xenova/all-MiniLM-L6-v2"
FILES = {"onnx/model.onnx": "minilm/1/model.onnx", "tokenizer.json": "tokenize/1/tokenizer.json"}
MODELS = Path(__file__).parent / "models"


def download(models: Path = MODELS) -> None:
    for name, place in FILES.items():
        if not (link := models / place).exists():
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)  # The cache may have been emptied under it.
            link.symlink_to(hf_hub_download(SOURCE, name))


if __name__ == "__main__":
    download()
