"""HTTP load from wrk, whose own cost is small beside a Python client's."""

import asyncio
import json
import tempfile
import urllib.request

import numpy as np
from workloads import Measurement, Workload

_SCRIPT = """
wrk.method, wrk.body = "POST", "{body}"
wrong = 0
function response(status, headers, body)
  if body ~= "{answer}" then wrong = wrong + 1 end
end
local threads = {{}}
function setup(thread) threads[#threads + 1] = thread end
function done(summary, latency)
  local per_second = summary.requests / summary.duration * 1e6
  print(per_second, latency:percentile(50) / 1000, threads[1]:get("wrong"))
end
"""


async def measure(
    address: str, is_kserve: bool, workload: Workload, concurrency: int, seconds: float
) -> Measurement:
    """One answer is checked by its values, and wrk holds all the others to its bytes."""
    x, expected = workload.pairs(0)[0]
    url, body = f"http://{address}/{workload.model}", x.tobytes()
    if is_kserve:
        tensor = {"name": "X", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
        url = f"http://{address}/v2/models/{workload.model}/infer"
        body = json.dumps({"inputs": [tensor]}).encode()
    answer = await asyncio.to_thread(lambda: urllib.request.urlopen(url, body).read())
    values = json.loads(answer)["outputs"][0]["data"] if is_kserve else np.frombuffer(answer, "f4")
    if list(values) != expected.ravel().tolist():
        raise AssertionError(f"{workload.model} answered {values} and not {expected}")

    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(_SCRIPT.format(body=_escaped(body), answer=_escaped(answer)))
        script.flush()
        options = ["-t1", f"-c{concurrency}", f"-d{max(1, round(seconds))}s", "-s", script.name]
        process = await asyncio.create_subprocess_exec("wrk", *options, url, stdout=-1)
        output, _ = await process.communicate()
    per_second, median_ms, wrong = map(float, output.splitlines()[-1].split())
    if wrong:
        raise AssertionError(f"{workload.model} gave {wrong:.0f} wrong answers")
    return Measurement(per_second, median_ms)


def _escaped(data: bytes) -> str:
    return "".join(f"\\{byte:03d}" for byte in data)
