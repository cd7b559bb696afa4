"""Models, embeddings, completions and chat, through OpenAI's own client."""

import base64
import json
from pathlib import Path

import numpy as np
import openai
import pytest

from support import eventually, require, says
from support.gateway import Http
from support.models import DOUBLE, ensemble, model, native, step, tensor, triton
from support.openai_api import SHOUT, client_of, embedder, switch, text, vector_of
from support.processes import WAIT_AT_GATE

# OpenAI's client marks `/v1/completions` so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TOKEN = "a-token-of-the-operator"
FLAGS = ["--gateway=1", "--token-file=models/double/token", "--max-json-bytes=200000"]
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}
ONE_TEXT = {"single": {"TEXT": ["a"]}, "gated": {"text_input": [["a"]]}}
HELLO = [{"role": "user", "content": "hi there"}]

#: Has the tensors of Triton's vLLM backend, and tells what it was given. It cuts a letter in two.
LIKE_VLLM = triton("""
    def execute(self, requests):
        for request in requests:
            given = {t.name(): t.as_numpy()[0] for t in request.inputs()}
            given = {k: v.decode() if type(v) is bytes else bool(v) for k, v in given.items()}
            said = json.dumps(given | {"letter": "é"}, ensure_ascii=False).encode()
            sender = request.get_response_sender()
            for piece, reason, flags in ((said[:-3], "None", 0), (said[-3:], "length", 1)):
                outputs = [
                    pb.Tensor("text_output", np.array([piece], object)),
                    pb.Tensor("finish_reason", np.array([reason], object)),
                    pb.Tensor("num_input_tokens", np.array([7], np.uint32)),
                    pb.Tensor("num_output_tokens", np.array([2], np.uint32)),
                ]
                sender.send(pb.InferenceResponse(outputs), flags)
""")
SWITCHES = ["exclude_input_in_output", "return_finish_reason"]
SWITCHES += ["return_num_input_tokens", "return_num_output_tokens"]
TELL_PARAMETERS = """
import json
return {"SAID": [[json.dumps(dict(r.parameters))] for r in requests]}
"""
COUNTING = """
counts = [[len(t.split())] for t in inputs["TEXT"][:, 0]]
return {"EMBEDDING": np.ones((len(counts), 2), "f"), "num_input_tokens": np.array(counts, "i")}
"""
EMBEDS = {"openai": {"task": "embeddings", "input": "TEXT", "output": "EMBEDDING"}}
#: Answers "none" with no output, and any other text with the wrong datatype.
WRONG = triton("""
    def execute(self, requests):
        [text] = requests[0].inputs()
        wrong = pb.Tensor("text_output", np.array([[7]], np.int32))
        if text.name() == "TEXT":
            wrong = pb.Tensor("EMBEDDING", np.array([[b"too long"]], object))
        return [pb.InferenceResponse([] if text.as_numpy().item() == b"none" else [wrong])]
""")
SMALL_TENANT = {"Batchline-Tenant": "small"}


def with_small_tenant(config, *files):
    """The model, at which that tenant may have only one request waiting."""
    section = config.get("batchline", {}) | {"tenants": {"small": {"max_queue_size": 1}}}
    return config | {"batchline": section}, *files


MODELS = {
    "embed": embedder(max_batch_size=4),
    "single": with_small_tenant(*embedder("FP16", max_batch_size=0)),
    "pipeline": ensemble(
        step("embed", {"TEXT": "TEXT"}, {"EMBEDDING": "EMBEDDING"}),
        inputs=[text("TEXT")],
        outputs=[tensor("EMBEDDING", [3], "FP32")],
        max_batch_size=4,
        batchline=EMBEDS,
    ),
    "counting": (
        model(
            [text("TEXT")],
            [tensor("EMBEDDING", [2], "FP32"), tensor("num_input_tokens", [1])],
            max_batch_size=2,
            batchline=EMBEDS,
        ),
        native(COUNTING),
    ),
    "shout": with_small_tenant(*SHOUT),
    # It does not stream, so one request at its gate keeps all others waiting.
    "gated": with_small_tenant(
        model([text("text_input")], [text("text_output")]),
        native(
            'parameters = {"gate": inputs["text_input"].item().decode().removeprefix("gate ")}\n'
            f'{WAIT_AT_GATE}\nreturn {{"text_output": inputs["text_input"]}}'
        ),
    ),
    "vllm": (
        model(
            [
                text("text_input"),
                text("sampling_parameters", optional=True),
                *map(switch, ["stream", *SWITCHES]),
            ],
            [
                text("text_output"),
                text("finish_reason"),
                tensor("num_input_tokens", [1], "UINT32"),
                tensor("num_output_tokens", [1], "UINT32"),
            ],
            max_batch_size=0,
            model_transaction_policy={"decoupled": True},
        ),
        LIKE_VLLM,
    ),
    "plain": (
        model(
            [text("ASKED")],
            [text("SAID")],
            batchline={
                "openai": {
                    "task": "generate",
                    "input": "ASKED",
                    "output": "SAID",
                    "sampling_parameters": ["max_tokens", "stop", "top_k"],
                }
            },
        ),
        native(TELL_PARAMETERS),
    ),
    "wrong_text": (model([text("text_input")], [text("text_output")]), WRONG),
    "wrong_vector": (embedder()[0], WRONG),
    "double": (model(), DOUBLE, (1,), {"token": TOKEN}),
}


@pytest.fixture(scope="module")
def api(served):
    with client_of(served.role, TOKEN) as client:
        yield client


def refusal(call, kind=openai.BadRequestError, **arguments):
    with pytest.raises(kind) as caught:
        call(**arguments)
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    return caught.value


def test_the_models_are_those_that_have_a_task(api):
    assert {each.id for each in api.models.list()} == MODELS.keys() - {"double"}
    assert api.models.retrieve("shout").object == "model"
    says(refusal(api.models.retrieve, openai.NotFoundError, model="double"), "batchline.openai")


@pytest.mark.parametrize("name", ["embed", "single", "pipeline"])
def test_a_list_longer_than_a_batch_is_embedded_in_order(api, name):
    texts = [f"naïve text {number}" for number in range(101)]
    response = api.embeddings.create(model=name, input=texts)
    assert [each.embedding for each in response.data] == list(map(vector_of, texts))
    assert [each.index for each in response.data] == list(range(101))
    assert (response.model, response.usage) == (name, None)


def test_an_embedding_comes_as_floats_or_as_base64_of_32_bits(api):
    def embed(form):
        [only] = api.embeddings.create(model="single", input="abc", encoding_format=form).data
        return only.embedding

    assert embed("float") == vector_of("abc")
    assert np.frombuffer(base64.b64decode(embed("base64")), "<f4").tolist() == vector_of("abc")


def test_the_tokens_of_all_parts_of_a_list_are_added_up(api):
    usage = api.embeddings.create(model="counting", input=["a b", "c", "d e f"], dimensions=2).usage
    assert (usage.prompt_tokens, usage.total_tokens) == (6, 6)


@pytest.mark.parametrize(
    ("arguments", "param", "words"),
    [
        ({"input": []}, "input", "one or more"),
        ({"input": ["a", ""]}, "input", "empty string at 1"),
        ({"input": ["a", 1]}, "input", "list of one or more strings"),
        ({"input": [[1, 2]]}, "input", "not tokens"),
        ({"input": ["a"] * 2049}, "input", "the most is 2,048"),
        ({"dimensions": 2}, "dimensions", "does not support"),
        ({"encoding_format": "hex"}, "encoding_format", "'float' or 'base64'"),
        ({"model": "shout"}, "model", "its task is generate"),
    ],
)
def test_a_bad_request_for_embeddings_names_its_parameter(api, arguments, param, words):
    error = refusal(api.embeddings.create, **{"model": "embed", "input": "a"} | arguments)
    assert error.param == param
    says(error, words)


def test_one_text_that_fails_gives_the_models_error(api):
    texts = ["a"] * 70 + ["raise"]
    error = refusal(api.embeddings.create, openai.InternalServerError, model="embed", input=texts)
    assert (error.type, error.code) == ("server_error", "model_error")
    says(error, "no vector for that")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("prompt", "words"), [("none", "no output"), ("seven", "is INT32")])
def test_a_completion_with_no_text_is_the_models_error(api, streams, prompt, words):
    asked = {"model": "wrong_text", "prompt": prompt, "stream": streams}
    error = refusal(api.completions.create, openai.InternalServerError, **asked)
    says(error, "'wrong_text'", "'text_output'", words)


def test_an_embedding_of_text_is_the_models_error(api):
    asked = {"model": "wrong_vector", "input": "a"}
    says(refusal(api.embeddings.create, openai.InternalServerError, **asked), "is BYTES")


def test_a_completion_has_a_choice_for_each_prompt(api):
    response = api.completions.create(model="shout", prompt=["a b c", "d"] * 10, max_tokens=2)
    choices = [(each.index, each.text, each.finish_reason) for each in response.choices]
    assert choices[-2:] == [(18, "A B", "length"), (19, "D", "stop")]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (40, 30)


def test_a_list_is_not_refused_for_a_queue_that_only_its_own_parts_fill(api):
    texts = [f"T{number}" for number in range(40)]
    response = api.embeddings.create(model="single", input=texts, extra_headers=SMALL_TENANT)
    assert [each.embedding for each in response.data] == list(map(vector_of, texts))
    asked = {"model": "shout", "prompt": texts, "extra_headers": SMALL_TENANT}
    assert [each.text for each in api.completions.create(**asked).choices] == texts
    chunks = [each.choices[0] for each in api.completions.create(**asked, stream=True)]
    assert sorted((c.index, c.text) for c in chunks if c.text) == list(enumerate(texts))


@pytest.mark.parametrize(
    ("path", "name", "member"),
    [("/v1/embeddings", "single", "input"), ("/v1/completions", "gated", "prompt")],
)
def test_a_list_is_refused_for_a_queue_that_others_fill(served, gate, path, name, member):
    http, headers = Http(served.role), AUTHORIZED | SMALL_TENANT
    body = {"model": name, member: "gate " + gate.parameters["gate"]}
    with http.begin("POST", path, body, AUTHORIZED):
        gate.entered()
        job = served.client.submit(name, ONE_TEXT[name], tenant="small")
        reply = http.post(path, body | {member: ["a"] * 40}, headers)
        job.cancel()
    assert (reply.status, reply.error["code"]) == (503, "overloaded")


def test_a_streamed_completion_comes_in_pieces(api):
    chunks = list(api.completions.create(model="shout", prompt="a b", stream=True))
    pieces = [(chunk.choices[0].text, chunk.choices[0].finish_reason) for chunk in chunks]
    assert pieces == [("A", None), (" B", None), ("", "stop")]
    assert len({chunk.id for chunk in chunks}) == 1


def test_a_chat_is_rendered_with_the_models_template(api):
    parts = [{"type": "text", "text": "{{ 7 * 7 }}"}]
    messages = [{"role": "developer", "content": parts}, *HELLO]
    [choice] = api.chat.completions.create(model="shout", messages=messages).choices
    assert choice.message.content == "<S>[SYSTEM] {{ 7 * 7 }} [USER] HI THERE [ASSISTANT]"
    again = [*HELLO, choice.message.model_dump(), *HELLO]
    response = api.chat.completions.create(model="shout", messages=again, max_completion_tokens=2)
    assert response.choices[0].message.content == "<S>[USER] HI"
    assert (response.choices[0].finish_reason, response.object) == ("length", "chat.completion")


def test_a_streamed_chat_adds_up_to_the_whole_one(api):
    whole = api.chat.completions.create(model="shout", messages=HELLO)
    options = {"stream_options": {"include_usage": True}}
    with api.chat.completions.stream(model="shout", messages=HELLO, **options) as stream:
        streamed = stream.get_final_completion()
    [choice] = streamed.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert choice.message.content == whole.choices[0].message.content
    assert streamed.usage.total_tokens == whole.usage.total_tokens == 8


def test_a_stream_ends_with_done(served):
    body = {"model": "plain", "prompt": "a", "stream": True}
    reply = Http(served.role).post("/v1/completions", body, AUTHORIZED)
    assert reply.headers["Content-Type"].startswith("text/event-stream")
    assert reply.body.endswith(b'"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n')


def test_a_model_like_vllms_needs_no_configuration(api):
    sampling = {"max_tokens": 5, "temperature": 0, "top_p": 0.5, "seed": 3}
    response = api.completions.create(model="vllm", prompt="hi", stop="\n", **sampling)
    given = json.loads(response.choices[0].text)
    assert json.loads(given.pop("sampling_parameters")) == sampling | {"stop": ["\n"]}
    switches = dict.fromkeys(SWITCHES, True)
    assert given == {"text_input": "hi", "stream": False, "letter": "é"} | switches
    assert response.choices[0].finish_reason == "length"
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (7, 4)

    chunks = api.completions.create(model="vllm", prompt="hi", stream=True)
    given = json.loads("".join(chunk.choices[0].text for chunk in chunks))
    assert (given["stream"], given["letter"]) == (True, "é")


def test_a_model_gets_the_sampling_parameters_that_it_lists_as_request_parameters(api):
    asked = {"model": "plain", "prompt": "a"}
    response = api.completions.create(**asked, max_tokens=3, stop=["."], extra_body={"top_k": 4})
    assert json.loads(response.choices[0].text) == {"max_tokens": 3, "stop": ".", "top_k": 4}
    assert response.usage is None
    assert refusal(api.completions.create, **asked, temperature=0.5).param == "temperature"
    assert refusal(api.completions.create, **asked, stop=["a", "b"]).param == "stop"
    assert refusal(api.completions.create, **asked, logprobs=0).param == "logprobs"


@pytest.mark.parametrize(
    ("arguments", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"extra_body": {"top_k": 3}}, "top_k"),
        ({"temperature": 3}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [*HELLO, {"role": "user"}]}, "messages[1].content"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
    ],
)
def test_a_parameter_that_is_not_honoured_is_refused_by_name(api, arguments, param):
    arguments = {"model": "shout", "messages": HELLO} | arguments
    error = refusal(api.chat.completions.create, **arguments)
    assert (error.param, error.type) == (param, "invalid_request_error")
    says(error.body["message"], param)


def test_values_that_ask_for_nothing_are_taken(api):
    neutral = {"n": 1, "logprobs": False, "presence_penalty": 0, "logit_bias": {}, "tools": None}
    response = api.chat.completions.create(model="shout", messages=HELLO, user="me", **neutral)
    assert response.choices[0].finish_reason == "stop"


def test_a_chat_that_no_template_takes_is_refused(api):
    chat = api.chat.completions.create
    says(refusal(chat, model="vllm", messages=HELLO), "no chat template", "/v1/completions")
    first = [{"role": "assistant", "content": "a"}]
    says(refusal(chat, model="shout", messages=first), "the user must begin")


def test_an_error_sets_the_status_until_a_stream_has_begun_and_is_an_event_after(api):
    asked = {"model": "shout", "stream": True}
    refusal(api.completions.create, openai.InternalServerError, prompt="raise", **asked)
    chunks = api.completions.create(prompt="a raise", **asked)
    assert next(chunks).choices[0].text == "A"
    with pytest.raises(openai.APIError, match="lost for words"):
        next(chunks)


@pytest.mark.parametrize("streams", [False, True])
def test_hanging_up_cancels_every_prompt(served, tmp_path, streams):
    marks = [tmp_path / "first", tmp_path / "second"]
    body = {"model": "shout", "prompt": [f"forever={mark}" for mark in marks], "stream": streams}
    with Http(served.role).begin("POST", "/v1/completions", body, AUTHORIZED):
        eventually(lambda: all(Path(f"{mark}.entered").exists() for mark in marks))
    eventually(lambda: all(Path(f"{mark}.cancelled").exists() for mark in marks))


def test_hanging_up_withdraws_the_rest_of_a_list(served, api, gate):
    def waiting():
        return int(served.redis.hget(served.keys("single").load, "requests") or 0)

    body = {"model": "single", "input": [f"gate {gate.parameters['gate']}", *["a"] * 99]}
    with Http(served.role).begin("POST", "/v1/embeddings", body, AUTHORIZED):
        gate.entered()
        assert waiting() == 16
    eventually(lambda: waiting() < 16, "the queue to shrink")


def test_a_wrong_token_is_told_from_a_missing_one(served):
    with client_of(served.role, "wrong") as stranger:
        says(refusal(stranger.models.list, openai.AuthenticationError), "does not know the token")
    for headers in ({}, {"Authorization": TOKEN}, {"Authorization": "Bearer"}):
        says(Http(served.role).get("/v1/models", headers).error["message"], "needs the header")


def test_the_gateways_own_refusals_have_openais_shape(served, api):
    with client_of(served.role, "wrong") as stranger:
        assert refusal(stranger.models.list, openai.AuthenticationError).code == "invalid_api_key"
    error = refusal(api.embeddings.create, openai.NotFoundError, model="embd", input="a")
    assert (error.code, error.param) == ("model_not_found", "model")
    says(error, "did you mean 'embed'")
    refusal(api.moderations.create, openai.NotFoundError, input="a")
    large = {"model": "embed", "input": "a" * 200_000}
    assert refusal(api.embeddings.create, openai.APIStatusError, **large).status_code == 413
    for body in (b"{", b"[]", b"{}", b'{"model": "embed", "input": "\\ud800"}'):
        reply = Http(served.role).post("/v1/embeddings", body, AUTHORIZED)
        assert (reply.status, reply.error["type"]) == (400, "invalid_request_error")


def test_langchain_chats_completes_and_embeds(api):
    require("langchain_openai")
    from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings

    ours = {"base_url": str(api.base_url), "api_key": TOKEN, "max_retries": 0}
    chat = ChatOpenAI(model="shout", temperature=0, max_tokens=3, **ours)
    message = chat.invoke("hi there")
    assert (message.content, message.usage_metadata["output_tokens"]) == ("<S>[USER] HI THERE", 3)
    assert "".join(chunk.content for chunk in chat.stream("hi there")) == message.content
    assert OpenAI(model="shout", **ours).batch(["a b", "c"]) == ["A B", "C"]
    embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **ours)
    assert embeddings.embed_documents(["a", "bc"]) == [vector_of("a"), vector_of("bc")]
