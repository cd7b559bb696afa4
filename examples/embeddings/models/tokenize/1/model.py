import sys

import numpy as np
from tokenizers import Tokenizer, Truncation

import batchline

#: The model's own max_seq_length, at which sentence-transformers cuts too.
MAX_TOKENS = 256


class Tokenize(batchline.Model):
    def load(self):
        tokenizer = Tokenizer.from_file(str(self.directory / "tokenizer.json"))
        # The file would pad everything to 128 tokens, and cut there too.
        tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=MAX_TOKENS)
        self.tokenizer = tokenizer.compile()

    def predict(self, inputs, requests):
        try:
            texts = [text.decode() for text in inputs["TEXT"][:, 0]]
        except UnicodeDecodeError as error:
            raise batchline.InvalidRequest(f"input 'TEXT' is not UTF-8: {error}") from None
        ids = [encoding.ids for encoding in self.tokenizer.encode_batch(texts)]
        if full := sum(len(sentence) == MAX_TOKENS for sentence in ids):
            print(f"{full} text(s) reached {MAX_TOKENS} tokens; the rest is cut", file=sys.stderr)
        return [as_arrays(ids[request.rows]) for request in requests]


def as_arrays(sentences):
    length = max(map(len, sentences))
    ids, mask, types = np.zeros((3, len(sentences), length), np.int64)
    for row, sentence in enumerate(sentences):
        ids[row, : len(sentence)] = sentence
        mask[row, : len(sentence)] = 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
