"""gRPC load from h2load, whose own cost is small beside a Python client's."""

import re
import struct
import tempfile

import grpc
import numpy as np
from servers import Server
from tritonclient.grpc import service_pb2
from workloads import Measurement, Workload, output_of

_METHOD = "/inference.GRPCInferenceService/ModelInfer"
#: What gRPC puts before a message: whether it is compressed, and its length.
_PREFIX = struct.Struct(">?I")


async def on_one_connection(
    server: Server, workload: Workload, callers: int, seconds: float
) -> Measurement:
    return await _load(server, workload, seconds, connections=1, streams=callers)


async def on_a_connection_each(
    server: Server, workload: Workload, callers: int, seconds: float
) -> Measurement:
    return await _load(server, workload, seconds, connections=callers, streams=1)


async def _load(
    server: Server, workload: Workload, seconds: float, connections: int, streams: int
) -> Measurement:
    """One answer is checked by its values. h2load shows no others, and a failed call has status
    200 too, so they are held to that answer's size.
    """
    x, expected = workload.pairs(0)[0]
    request = service_pb2.ModelInferRequest(
        model_name=workload.model,
        inputs=[{"name": "X", "datatype": "FP32", "shape": x.shape}],
        raw_input_contents=[x.tobytes()],
    ).SerializeToString()
    async with grpc.aio.insecure_channel(server.grpc) as channel:
        answer = await channel.unary_unary(_METHOD)(request)
    [values] = service_pb2.ModelInferResponse.FromString(answer).raw_output_contents
    workload.check(np.frombuffer(values, np.float32), expected)

    with tempfile.NamedTemporaryFile() as body:
        body.write(_PREFIX.pack(False, len(request)) + request)
        body.flush()
        report = await output_of(
            *("h2load", f"-c{connections}", f"-m{streams}", f"-D{seconds * 1000:.0f}ms"),
            *("-Hcontent-type: application/grpc", "-Hte: trailers", "-d", body.name),
            f"http://{server.grpc}{_METHOD}",
        )
    answered, failed, data_bytes = map(
        int, re.search(r"(\d+) succeeded, (\d+) failed.*\((\d+)\) data", report, re.S).groups()
    )
    if failed or not answered or data_bytes < answered * (_PREFIX.size + len(answer)):
        raise AssertionError(f"{workload.model} failed some calls:\n{report}")
    return Measurement(answered / seconds, requests=answered)
