"""The text of a scrape, which Triton's dashboards and tools read."""

import subprocess
import sys

from batchline.broker.telemetry.model_metrics import Family
from batchline.monitoring.scraper import render


def test_names_types_and_numbers_are_spelt_as_in_triton():
    def family(name, kind, value, **labels):
        return Family(name, "is untyped", kind, [(name, labels, value)])

    waits = [("w_bucket", {"le": "+Inf"}, 2), ("w_count", {}, 2), ("w_sum", {}, 1234567.5)]
    page = render(
        [
            family("nv_inference_count", "counter", 5, version="1", model="a 1.0"),
            family("batchline_retries_total", "counter", 0),
            family("nv_gpu_memory_used_bytes", "gauge", 8.5e9, gpu_uuid="GPU-1"),
            Family("w", "2.0", "histogram", waits),
        ]
    )
    assert page.splitlines() == [
        "# HELP nv_inference_count is untyped",
        "# TYPE nv_inference_count counter",
        'nv_inference_count{model="a 1.0",version="1"} 5',
        "# HELP batchline_retries_total is untyped",
        "# TYPE batchline_retries_total counter",
        "batchline_retries_total 0",
        "# HELP nv_gpu_memory_used_bytes is untyped",
        "# TYPE nv_gpu_memory_used_bytes gauge",
        'nv_gpu_memory_used_bytes{gpu_uuid="GPU-1"} 8500000000',
        "# HELP w 2.0",
        "# TYPE w histogram",
        'w_bucket{le="+Inf"} 2',
        "w_count 2",
        "w_sum 1234567.5",
    ]


def test_a_port_that_has_not_been_scraped_has_not_loaded_the_library():
    code = "import sys, batchline.monitoring.port; print('prometheus_client' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "False\n"
