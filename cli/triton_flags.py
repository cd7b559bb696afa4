"""The flags of `tritonserver` that `serve` takes beside its own."""

import logging
from collections.abc import Mapping
from typing import Any

import click
from click.core import ParameterSource

from .options import PROTOCOLS, together
from .repositories import REPOSITORY

log = logging.getLogger(__name__)

_CONFIGURATION = "a configuration is always completed where it lacks something"
_LOGS = "logs go to standard error"
_TRACES = "traces are set up by OpenTelemetry's variables"
#: Flags that are accepted with a warning, since they only tune Triton or concern a feature that
#: Batchline lacks. Each key is the reason that the warning gives.
IGNORED = {
    "it only tunes Triton": """
        backend-config buffer-manager-thread-count cuda-memory-pool-byte-size
        cuda-virtual-address-size enable-peer-access grpc-http2-max-ping-strikes
        grpc-http2-max-pings-without-data grpc-http2-min-recv-ping-interval-without-data
        grpc-infer-allocation-pool-size grpc-infer-response-compression-level
        grpc-infer-thread-count grpc-keepalive-permit-without-calls grpc-keepalive-time
        grpc-keepalive-timeout grpc-max-connection-age grpc-max-connection-age-grace host-policy
        http-thread-count min-supported-compute-capability model-load-gpu-limit
        model-load-retry-count model-load-thread-count pinned-memory-pool-byte-size rate-limit
        rate-limit-resource""",
    "the metrics are always the same": """
        allow-cpu-metrics allow-gpu-metrics metrics-config metrics-interval-ms""",
    "each model's response cache is in Redis": """
        cache-config cache-directory response-cache-byte-size""",
    "nothing is loaded from that folder": "repoagent-directory",
    "--processes is the way to share a port": "reuse-grpc-port reuse-http-port",
    "it is for a service that is off": """
        grpc-root-cert grpc-server-cert grpc-server-key sagemaker-port sagemaker-safe-port-range
        sagemaker-thread-count vertex-ai-default-model vertex-ai-port vertex-ai-thread-count""",
    _CONFIGURATION: "strict-model-config",
    _LOGS: "log-error log-file log-info log-warning",
    _TRACES: "trace-config trace-count trace-file trace-level trace-log-frequency trace-rate",
}
#: Flags that are refused, since ignoring them would change results or leave the server open. Each
#: has the advice that its error gives.
REFUSED = {
    "grpc-restricted-protocol": "--token-file guards every call",
    "http-restricted-api": "--token-file guards every call",
    "model-config-name": "put the chosen configuration in the model's config.pbtxt",
}
REFUSED_IF_TRUE = {
    "allow-sagemaker": "only KServe's routes are served",
    "allow-vertex-ai": "only KServe's routes are served",
    "grpc-use-ssl": "--tls-cert and --tls-key serve TLS, on all three ports",
    "grpc-use-ssl-mutual": "put a proxy in front that checks clients' certificates",
    "model-namespacing": "give the models unique names, or serve each repository apart",
}


def _ignored(name: str, reason: str, **settings: Any) -> Any:
    def warn(_context: object, _parameter: object, value: object) -> None:
        if value:
            log.warning("--%s has no effect, because %s", name, reason)

    return click.option(f"--{name}", hidden=True, expose_value=False, callback=warn, **settings)


def _refused(name: str, advice: str, kind: type) -> Any:
    def refuse(_context: object, _parameter: object, value: object) -> None:
        if value:
            raise click.UsageError(f"--{name} is not supported; {advice}")

    return click.option(f"--{name}", hidden=True, expose_value=False, callback=refuse, type=kind)


triton_flags = together(
    click.option(
        "--model-repository",
        "--model-store",
        "more_roots",
        type=REPOSITORY,
        multiple=True,
        help="The same as REPOSITORY. Most other flags of tritonserver are taken too.",
    ),
    click.option("--exit-timeout-secs", type=click.FloatRange(0, 1e6), hidden=True),
    click.option("--id", "server_id", hidden=True),
    _ignored("disable-auto-complete-config", _CONFIGURATION, is_flag=True),
    *(_ignored(name, reason) for reason, names in IGNORED.items() for name in names.split()),
    *(_refused(name, advice, str) for name, advice in REFUSED.items()),
    *(_refused(name, advice, bool) for name, advice in REFUSED_IF_TRUE.items()),
)


def translate(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags, with Triton's put under our names."""
    roots = (*flags["roots"], *flags["more_roots"])
    if not roots:
        raise click.UsageError("give a REPOSITORY, or --model-repository")
    has_host = click.get_current_context().get_parameter_source("host") != ParameterSource.DEFAULT
    if flags["more_roots"] and not has_host and not any(flags[f"{p}_address"] for p in PROTOCOLS):
        log.warning("only this machine can connect; to listen as Triton does, add --host 0.0.0.0")
    renamed = {"drain_timeout_s": flags["exit_timeout_secs"], "server_name": flags["server_id"]}
    return {**flags, "roots": roots} | {n: v for n, v in renamed.items() if v is not None}
