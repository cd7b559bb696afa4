import numpy as np
from tokenizers import Tokenizer

import batchline


class Tokenize(batchline.Model):
    def load(self):
        self.tokenizer = Tokenizer.from_file(str(self.directory / "tokenizer.json")).compile()

    def predict(self, inputs, requests):
        try:
            prompt = inputs["PROMPT"].item().decode()
        except UnicodeDecodeError as error:
            raise batchline.InvalidRequest(f"input 'PROMPT' is not UTF-8: {error}") from None
        if not prompt:
            raise batchline.InvalidRequest("input 'PROMPT' is empty; give some text to continue")
        return {"IDS": np.array(self.tokenizer.encode(prompt).ids, np.uint32)}
