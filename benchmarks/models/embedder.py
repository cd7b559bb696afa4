"""The whole of `embed` in one object, for the peers and for the loop with no server."""

from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer


class Embedder:
    def __init__(self, example_models):
        tokenizer = Tokenizer.from_file(str(Path(example_models, "tokenize/1/tokenizer.json")))
        tokenizer.padding = None
        self.tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 2
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        path = Path(example_models, "minilm/1/model.onnx")
        self.session = onnxruntime.InferenceSession(str(path), options)

    def __call__(self, texts, group):
        """Sorts them by length, and runs `group` at a time, each padded to its longest."""
        sentences = [encoding.ids for encoding in self.tokenizer.encode_batch(texts)]
        order = sorted(range(len(texts)), key=lambda at: len(sentences[at]))
        vectors = np.empty((len(texts), 384), np.float32)
        for start in range(0, len(texts), group):
            places = order[start : start + group]
            ids, mask, types = np.zeros((3, len(places), len(sentences[places[-1]])), np.int64)
            for row, at in enumerate(places):
                ids[row, : len(sentences[at])], mask[row, : len(sentences[at])] = sentences[at], 1
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
            total = np.einsum(
                "bth,bt->bh", self.session.run(None, feed)[0], mask.astype(np.float32)
            )
            vectors[places] = total / np.linalg.norm(total, axis=1, keepdims=True)
        return vectors
