"""The expected texts are from transformers' `generate(do_sample=False)`, on PyTorch."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import batchline
from support import ROOT, says
from support.examples import download, serving

EXAMPLE = ROOT / "examples" / "generate"
CITY = "The history of the city begins"
CITY_23 = (
    " with the arrival of the first settlers in the area."
    " The first settlers arrived in the area in the early 1800s"
)
CITY_32 = CITY_23 + ", and the first settlers arrived in the area"
COUNTING = "one two three four five six seven eight " * 124 + "one"  # 993 tokens.

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module", autouse=True)
def downloaded():
    download(EXAMPLE)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        serving(EXAMPLE, tmp_path_factory.mktemp("generate")) as url,
        batchline.Client(url) as client,
    ):
        yield client


def pieces(client, prompt, max_tokens=None):
    """Each piece is decoded alone, so one that is not valid UTF-8 raises."""
    inputs = {"PROMPT": [prompt]} | ({} if max_tokens is None else {"MAX_TOKENS": [max_tokens]})
    with client.stream("generate", inputs) as responses:
        return [response["TEXT"][0].decode() for response in responses]


def test_the_text_matches_transformers_and_comes_a_token_at_a_time(client):
    text = pieces(client, CITY, 23)
    assert ("".join(text), len(text)) == (CITY_23, 23)


def test_max_tokens_may_be_left_out(client):
    assert "".join(pieces(client, CITY)) == CITY_32


def test_a_character_that_spans_tokens_comes_whole_or_not_at_all(client):
    assert pieces(client, "🙂🙂🙂🙂", 8) == ["🙂"] * 4  # Each is two tokens.
    assert pieces(client, "🙂🙂🙂🙂", 7) == ["🙂"] * 3
    assert pieces(client, "🙂🙂🙂🙂", 1) == []


def test_a_request_may_fill_the_context_and_stops_at_the_end_token(client):
    expected = " three four five six seven eight one" * 4 + " six"
    assert "".join(pieces(client, COUNTING, 1024 - 993)) == expected


def test_streams_that_share_the_model_keep_their_own_text(client):
    expected = {
        CITY: " with the arrival of the first settlers in",
        "My favourite thing about the city is": " that it's a place where people can",
        "When the train arrived,": " the train was stopped and the train was",
        "日本語の日本語の日本語の": "話語の日",
    }
    with ThreadPoolExecutor(len(expected)) as pool:
        texts = pool.map(lambda prompt: "".join(pieces(client, prompt, 8)), expected)
    assert list(texts) == list(expected.values())


def test_the_model_carries_on_after_a_reader_leaves_early(client):
    with client.stream("generate", {"PROMPT": [CITY], "MAX_TOKENS": [1000]}) as responses:
        assert next(iter(responses))["TEXT"][0] == b" with"
    assert pieces(client, CITY, 2) == [" with", " the"]


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "words"),
    [
        pytest.param("", None, ["PROMPT", "empty"], id="empty"),
        pytest.param(b"\xff", None, ["PROMPT", "UTF-8"], id="not text"),
        pytest.param(" word" * 2000, None, ["2000 tokens", "1024"], id="too long"),
        pytest.param(COUNTING, 32, ["993 tokens", "MAX_TOKENS is 32", "1024"], id="one too many"),
        pytest.param(CITY, 0, ["MAX_TOKENS", "at least 1"], id="no tokens"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(client, prompt, max_tokens, words):
    with pytest.raises(batchline.InvalidRequest) as caught:
        pieces(client, prompt, max_tokens)
    says(caught, *words)


def test_the_demo_continues_its_prompt():
    output = subprocess.check_output([sys.executable, EXAMPLE / "demo.py"], text=True)
    assert output.strip() == CITY + CITY_23
