import batchline.testing
from support import ROOT
from support.examples import download

EXAMPLE = ROOT / "examples" / "embeddings"


def test_text_is_cut_at_the_models_own_limit_and_the_log_says_so(capsys):
    download(EXAMPLE)
    with batchline.testing.load(EXAMPLE / "models" / "tokenize") as tokenize:
        assert tokenize.infer({"TEXT": ["cat " * 200]})["input_ids"].shape == (1, 202)
        assert "256 tokens" not in capsys.readouterr().err
        assert tokenize.infer({"TEXT": ["cat " * 300]})["input_ids"].shape == (1, 256)
        assert "256 tokens" in capsys.readouterr().err
