"""HTTP load from wrk, whose own cost is small beside a Python client's."""

import itertools
import json
import tempfile
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import aiohttp
import numpy as np
from servers import Server
from workloads import Measurement, Workload, output_of

_JSON_LENGTH = "Inference-Header-Content-Length"
_HEADERS_OF_REQUESTS = {
    "User-Agent": "python-requests/2.32.3",
    "Accept-Encoding": "gzip, deflate",
    "Accept": "*/*",
    "Connection": "keep-alive",
    "Content-Type": "application/json",
}

#: Every script ends with this. It needs `is_right(answer)`.
_COUNTING = """
wrong = 0
function response(status, headers, answer)
  if status ~= 200 or not is_right(answer) then wrong = wrong + 1 end
end
local threads = {}
function setup(thread) threads[#threads + 1] = thread end
function done(summary, latency)
  local errors = summary.errors
  local failed = threads[1]:get("wrong") + errors.connect + errors.read + errors.write
  print(summary.requests, summary.duration, latency:percentile(50), failed)
end
"""

#: Request n has the id n, and 16 values that count up from n. `tiny` adds 1 to each.
_DISTINCT = """
local sent, waiting = os.time() % 100 * 100000, {}
local form = '{"id":"%d","inputs":[{"name":"X","datatype":"FP32","shape":[1,16],"data":[%s]}]}'
function request()
  sent = sent + 1
  waiting[sent] = true
  local values = {}
  for at = 1, 16 do values[at] = sent + at - 1 end
  return wrk.format("POST", nil, nil, form:format(sent, table.concat(values, ".0,") .. ".0"))
end
function is_right(answer)
  local id, at = tonumber(answer:match('"id": ?"(%d+)"')), 0
  if not waiting[id] then return false end
  waiting[id] = nil
  for value in answer:match('"data": ?%[(.-)%]'):gmatch("[^,]+") do
    at = at + 1
    if tonumber(value) ~= id + at then return false end
  end
  return at == 16
end
"""

#: What a proxy and a tracer add to each request. Spaces after the JSON make its length vary.
_TAGGED = """
local sent, form = 0, nil
function request()
  if not form then
    wrk.headers["X-Forwarded-For"], wrk.headers["X-Forwarded-Proto"] = "192.0.2.1", "https"
    wrk.headers["X-Request-Id"], wrk.headers["traceparent"] = "%032x", "00-%032x-%016x-00"
    form = wrk.format():gsub("Length: %d+", "Length: @")
  end
  sent = sent + 1
  local spaces = sent % 500
  return form:format(sent, sent, sent):gsub("@", #wrk.body + spaces) .. string.rep(" ", spaces)
end
"""

#: Sends any of `posts`, each a path and a body, and takes any of `answers`.
_AT_RANDOM = """
local forms = {}
function request()
  local at = math.random(#posts)
  forms[at] = forms[at] or wrk.format("POST", posts[at][1], nil, posts[at][2])
  return forms[at]
end
function is_right(answer) return answers[answer] end
"""


class Post(NamedTuple):
    path: str
    headers: dict[str, str]
    body: bytes
    is_binary: bool = False


def _bare(model: str, x: np.ndarray) -> Post:
    return Post(f"/{model}", {}, x.tobytes(), is_binary=True)


def _json(model: str, x: np.ndarray) -> Post:
    tensor = {"name": "X", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
    return Post(_infer_path(model), {}, json.dumps({"inputs": [tensor]}).encode())


def _json_like_requests(model: str, x: np.ndarray) -> Post:
    return _json(model, x)._replace(headers=_HEADERS_OF_REQUESTS)


def _binary(model: str, x: np.ndarray) -> Post:
    size = {"binary_data_size": x.nbytes}
    tensor = {"name": "X", "datatype": "FP32", "shape": x.shape, "parameters": size}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    headers = {_JSON_LENGTH: str(len(head))}
    return Post(_infer_path(model), headers, head + x.tobytes(), is_binary=True)


def _infer_path(model: str) -> str:
    return f"/v2/models/{model}/infer"


async def _checked_answer(
    post: Post, server: Server, workload: Workload, expected: np.ndarray
) -> bytes:
    """The answer's bytes, once its values have been checked."""
    url, unasked = f"http://{server.http}{post.path}", ["Accept-Encoding", "Content-Type"]
    async with (
        aiohttp.ClientSession(auto_decompress=False, skip_auto_headers=unasked) as session,
        session.post(url, data=post.body, headers=post.headers, raise_for_status=True) as response,
    ):
        answer = plain = await response.read()
    if "Content-Encoding" in response.headers:
        plain = zlib.decompress(answer, wbits=32 + zlib.MAX_WBITS)  # Either gzip or deflate.
    if post.is_binary:
        y = np.frombuffer(plain, np.float32, offset=int(response.headers.get(_JSON_LENGTH, 0)))
    else:
        y = np.array(json.loads(plain)["outputs"][0]["data"], np.float32)
    workload.check(y, expected)
    return answer


async def _repeat(
    encode: Callable[[str, np.ndarray], Post],
    server: Server,
    workload: Workload,
    callers: int,
    seconds: float,
    more_script: str = "",
) -> Measurement:
    """One answer is checked by its values, and wrk holds all the others to its bytes."""
    x, expected = workload.pairs(0)[0]
    post = encode(workload.model, x)
    answer = await _checked_answer(post, server, workload, expected)
    script = [
        f'wrk.method, wrk.body = "POST", "{escaped(post.body)}"',
        *(f'wrk.headers["{name}"] = "{value}"' for name, value in post.headers.items()),
        f'function is_right(answer) return answer == "{escaped(answer)}" end',
        more_script,
    ]
    url = f"http://{server.http}{post.path}"
    return await run_script("\n".join(script), url, callers, seconds)


bare, binary = partial(_repeat, _bare), partial(_repeat, _binary)
as_json, like_requests = partial(_repeat, _json), partial(_repeat, _json_like_requests)
through_a_proxy = partial(like_requests, more_script=_TAGGED)


async def distinct(server: Server, workload: Workload, callers: int, seconds: float) -> Measurement:
    """No two requests have the same id or data, and each answer's values are checked."""
    url = f"http://{server.http}{_infer_path(workload.model)}"
    return await run_script(_DISTINCT, url, callers, seconds)


async def at_random(
    server: Server, workload: Workload, callers: int, seconds: float
) -> Measurement:
    """Each request is any of the workload's first eight inputs, for any copy of its model."""
    script = ["posts, answers = {}, {}"]
    for model, (x, expected) in itertools.product(workload.models, workload.pairs(0)[:8]):
        post = _json(model, x)
        answer = await _checked_answer(post, server, workload, expected)
        script.append(f'posts[#posts + 1] = {{"{post.path}", "{escaped(post.body)}"}}')
        script.append(f'answers["{escaped(answer)}"] = true')
    url = f"http://{server.http}/"
    return await run_script("\n".join([*script, _AT_RANDOM]), url, callers, seconds)


async def run_script(script: str, url: str, callers: int, seconds: float) -> Measurement:
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as file:
        file.write(script + _COUNTING)
        file.flush()
        duration = f"-d{max(1, round(seconds))}s"  # It takes whole seconds only.
        report = await output_of("wrk", "-t1", f"-c{callers}", duration, "-s", file.name, url)
    answered, elapsed_us, median_us, failed = map(int, report.splitlines()[-1].split())
    if failed or not answered:
        raise AssertionError(f"{url} failed {failed} requests, or answered wrongly:\n{report}")
    return Measurement(answered / elapsed_us * 1e6, median_us / 1000, answered)


def escaped(data: bytes) -> str:
    return "".join(f"\\{byte:03d}" for byte in data)
