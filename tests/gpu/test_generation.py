"""The text generation example on a GPU, with small random weights in place of a download."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchline.broker.fleet.registry import Catalog
from batchline.repository.gpus import usable_gpus
from support import ROOT

WORDS, TOKENS = 500, 20
#: The GPU computes in 16 bits, so it may choose a token whose score is this far below the best.
ROUNDING = 0.25


def write_network(folder):
    """Returns the network. Its tokens are the words "0", "1" and so on, and none ends a text."""
    import torch

    transformers = pytest.importorskip("transformers", minversion="5")
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(WORDS)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    network = transformers.LlamaForCausalLM(config).bfloat16()
    network.save_pretrained(folder)
    return network.float()


def test_streams_that_share_passes_get_the_tokens_of_their_prompts_alone(site):
    if not (gpus := usable_gpus("pytorch")).number:
        pytest.skip(gpus.reason)
    import torch

    downloads = shutil.ignore_patterns("*.json", "*.safetensors")
    shutil.copytree(ROOT / "examples/generate/models", site.repository, ignore=downloads)
    network = write_network(site.repository / "generate/1")
    site.serve()
    [group] = Catalog(site.broker).read()["generate"].document["instance_group"]
    assert group["kind"] == "KIND_GPU"

    def generate(prompt):
        sampling = json.dumps({"temperature": 0, "max_tokens": TOKENS})
        inputs = {"text_input": [[" ".join(map(str, prompt))]], "sampling_parameters": [[sampling]]}
        with site.client.stream("generate", inputs) as responses:
            return [int(response["text_output"].item()) for response in responses]

    prompts = [torch.randint(WORDS, [length]).tolist() for length in range(1, 41)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        for prompt, tokens in zip(prompts, pool.map(generate, prompts), strict=True):
            scores = network(torch.tensor([prompt + tokens[:-1]])).logits[0, -TOKENS:]
            assert (scores.amax(1) - scores[range(TOKENS), tokens]).max() < ROUNDING
