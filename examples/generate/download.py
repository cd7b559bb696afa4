"""Links the weights and the tokenizer, from Hugging Face's cache, into the model repository."""

from pathlib import Path

from huggingface_hub import hf_hub_download

SOURCE = "distilbert/distilgpt2"
FILES = (
    "gpt2/1/config.json",
    "gpt2/1/model.safetensors",
    "gpt2/1/tokenizer.json",
    "tokenize/1/tokenizer.json",
)
MODELS = Path(__file__).parent / "models"


def download(models: Path = MODELS) -> None:
    for place in FILES:
        if not (link := models / place).exists():
            link.unlink(missing_ok=True)  # The cache may have been emptied under it.
            link.symlink_to(hf_hub_download(SOURCE, link.name))


if __name__ == "__main__":
    download()
