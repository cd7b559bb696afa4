"""GPT-2 in numpy, with a key-value cache and greedy decoding."""

import json
import math

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import batchline

DEFAULT_MAX_TOKENS = 32


class Generate(batchline.Model):
    def load(self):
        self.network = Network(self.directory)
        self.tokenizer = Tokenizer.from_file(str(self.directory / "tokenizer.json")).compile()

    def stream(self, inputs, request):
        ids = inputs["IDS"]
        max_tokens = inputs["MAX_TOKENS"].item() if "MAX_TOKENS" in inputs else DEFAULT_MAX_TOKENS
        if max_tokens < 1:
            raise batchline.InvalidRequest(f"MAX_TOKENS is {max_tokens} but must be at least 1")
        if len(ids) + max_tokens > self.network.context:
            raise batchline.InvalidRequest(
                f"the prompt has {len(ids)} tokens and MAX_TOKENS is {max_tokens}, but the model "
                f"holds {self.network.context} in all; shorten the prompt or lower MAX_TOKENS"
            )
        # A token can end inside a character. The decoder holds it back until the rest has come,
        # so every piece is valid UTF-8, and a character that MAX_TOKENS cuts short is left out.
        decoder = self.tokenizer.decode_stream()
        for token in self.network.generate(ids, max_tokens):
            if text := decoder.step(token):
                yield {"TEXT": np.array([text.encode()], object)}


class Network:
    def __init__(self, directory):
        config = json.loads((directory / "config.json").read_text())
        self.layers, self.heads, self.width = config["n_layer"], config["n_head"], config["n_embd"]
        self.context, self.end_token = config["n_positions"], config["eos_token_id"]
        self.epsilon = config["layer_norm_epsilon"]
        weights = load_file(directory / "model.safetensors")
        self.weights = {name.removeprefix("transformer."): w for name, w in weights.items()}

    def generate(self, ids, max_tokens):
        # The cache belongs to this generator, so requests can take turns on one network.
        shape = (self.layers, 2, self.heads, len(ids) + max_tokens, self.width // self.heads)
        cache, start = np.empty(shape, np.float32), 0
        for _ in range(max_tokens):
            token = int(self.logits(ids, cache, start).argmax())
            if token == self.end_token:
                return
            yield token
            ids, start = [token], start + len(ids)

    def logits(self, ids, cache, start):
        """Scores for the token after `ids`, which follow the `start` tokens in the cache."""
        embeddings = self.weights["wte.weight"]
        x = embeddings[ids] + self.weights["wpe.weight"][start : start + len(ids)]
        for layer in range(self.layers):
            block = f"h.{layer}"
            x += self.attend(f"{block}.attn", self.norm(f"{block}.ln_1", x), cache[layer], start)
            hidden = self.linear(f"{block}.mlp.c_fc", self.norm(f"{block}.ln_2", x))
            x += self.linear(f"{block}.mlp.c_proj", gelu(hidden))
        return embeddings @ self.norm("ln_f", x[-1])

    def attend(self, name, x, cache, start):
        end = start + len(x)
        projected = self.linear(f"{name}.c_attn", x).reshape(len(x), 3, self.heads, -1)
        projected = projected.transpose(1, 2, 0, 3)  # Queries, keys, values: [head, token, size].
        cache[:, :, start:end] = projected[1:]
        queries, (keys, values) = projected[0], cache[:, :, :end]
        scores = queries @ keys.swapaxes(1, 2) / math.sqrt(keys.shape[-1])
        scores[:, np.arange(end) > np.arange(start, end)[:, None]] = -np.inf  # No looking ahead.
        mixed = softmax(scores) @ values
        return self.linear(f"{name}.c_proj", mixed.swapaxes(0, 1).reshape(x.shape))

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.epsilon)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
