"""Writes the model repositories that the servers load."""

import itertools
import runpy
import shutil
import sys
from pathlib import Path

import yaml

_SOURCES = Path(__file__).parent / "models"
_EXAMPLES = Path(__file__).parents[1] / "examples"
#: Where the Makefile puts the libraries of examples/generate.
GENERATE_ENV = {"PYTHONPATH": str(Path(sys.prefix, "generate"))}
_IMAGE = "3, 224, 224"
MANY = tuple(f"many{n}" for n in range(10))


def write_shared(root: Path, delay_us: int, wanted: set[str]) -> Path:
    """Those wanted of the models that Batchline and Triton both load."""
    batching = f"dynamic_batching {{ max_queue_delay_microseconds: {delay_us} }}\n"
    vectors = _tensors("16", "16")
    oldest = f"max_candidate_sequences: 64 max_queue_delay_microseconds: {delay_us}"
    sequences = f"sequence_batching {{ oldest {{ {oldest} }} }}\n"
    decoupled = "model_transaction_policy { decoupled: true }\n"
    if wanted & {"tiny", "calling", "sequence_chain"}:
        _write(root / "tiny", vectors + batching, "add_one.py")
    if "calling" in wanted:
        _write(root / "calling", vectors + batching, "call_tiny.py")
    if "varied" in wanted:
        _write(root / "varied", _tensors("-1", "-1") + batching, "add_one.py")
    if wanted & {"sequence", "sequence_chain"}:
        _write(root / "sequence", vectors + sequences, "add_one.py")
    if "sequence_chain" in wanted:
        _write(root / "sequence_chain", vectors + _steps("tiny", "sequence", "tiny"))
    if "unbatched" in wanted:
        _write(root / "unbatched", vectors, "add_one.py")
    if "busy" in wanted:
        config = _tensors("16", "16", batch=4) + batching + _parameters(wait_ms=2)
        _write(root / "busy", config, "wait_and_add.py")
    for name in MANY if "many" in wanted else ():
        _write(root / name, vectors + batching + _parameters(wait_ms=3), "wait_and_add.py")
    slow = _tensors("16", "16", batch=1) + _parameters(wait_ms=8)
    if "slow" in wanted:
        _write(root / "slow", slow, "wait_and_add.py", instances=4)
    if "slow_sequence" in wanted:
        _write(root / "slow_sequence", slow + sequences, "wait_and_add.py", instances=4)
    if "chain" in wanted:
        for name in (links := ("link1", "link2", "link3")):
            _write(root / name, vectors + batching, "add_one.py")
        _write(root / "chain", vectors + _steps(*links))
    if "wide" in wanted:
        for name in (links := ("wide1", "wide2", "wide3")):
            _write(root / name, _tensors("4096", "4096") + batching, "add_one.py")
        _write(root / "wide", _tensors("4096", "4096") + _steps(*links))
    if wanted & {"image", "double"}:
        for name, factor in (("double", 2), ("quarter", 0.25)):
            config = _tensors(_IMAGE, _IMAGE) + batching + _parameters(factor=factor)
            _write(root / name, config, "scale.py")
        _write(root / "mean", _tensors(_IMAGE, "3") + batching, "scale.py")
        _write(root / "image", _tensors(_IMAGE, "3") + _steps("double", "quarter", "mean"))
    if "stream" in wanted:
        _write(root / "stream", vectors + batching + decoupled, "count.py")
    if "engine" in wanted:
        _write(root / "engine", vectors + decoupled, "engine.py")
    return root


def write_generate(root: Path, streams: int) -> Path:
    """The example, with at most this many streams in a forward pass."""
    shutil.copytree(example("generate"), root, symlinks=True)
    path = root / "generate" / "config.yaml"
    changes = {"max_batch_size": streams, "instance_group": [{"kind": "CPU"}]}
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))
    return root


def example(name: str) -> Path:
    """An example's repository, with its weights downloaded."""
    runpy.run_path(str(_EXAMPLES / name / "download.py"))["download"]()
    return _EXAMPLES / name / "models"


def embed_files() -> Path:
    return example("embeddings")


def write_our_embed(root: Path, instances: int) -> Path:
    """The example's ensemble as it is, but that the instances of MiniLM have two threads in all."""
    shutil.copytree(embed_files(), root, symlinks=True)
    path = root / "minilm" / "config.yaml"
    threads = {
        "instance_group": [{"count": instances}],
        "parameters": {"intra_op_thread_count": str(2 // instances)},
    }
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | threads))
    return root


def write_tritons_embed(root: Path, delay_us: int) -> Path:
    """This Triton has no ONNX backend, and pads nothing, so one Python model does it all."""
    for name, group in (("embed", 32), ("embed_sorted", 4)):
        config = (
            'max_batch_size: 32\ninput [ { name: "TEXT" data_type: TYPE_STRING dims: [ 1 ] } ]\n'
            'output [ { name: "EMBEDDING" data_type: TYPE_FP32 dims: [ 384 ] } ]\n'
            f"dynamic_batching {{ max_queue_delay_microseconds: {delay_us} }}\n"
        )
        _write(root / name, config + _parameters(files=embed_files(), group=group), "embed.py")
        shutil.copy(_SOURCES / "embedder.py", root / name / "1")
    return root


def _write(directory: Path, config: str, source: str | None = None, instances: int = 1) -> None:
    (directory / "1").mkdir(parents=True)
    if source is None:
        config = f'platform: "ensemble"\n{config}'
    else:
        shutil.copy(_SOURCES / source, directory / "1" / "model.py")
        group = f"instance_group [ {{ count: {instances} kind: KIND_CPU }} ]"
        config = f'backend: "python"\n{config}{group}\n'
    (directory / "config.pbtxt").write_text(config)


def _tensors(input_dims: str, output_dims: str, batch: int = 32) -> str:
    return (
        f"max_batch_size: {batch}\n"
        f'input [ {{ name: "X" data_type: TYPE_FP32 dims: [ {input_dims} ] }} ]\n'
        f'output [ {{ name: "Y" data_type: TYPE_FP32 dims: [ {output_dims} ] }} ]\n'
    )


def _parameters(**values: object) -> str:
    line = 'parameters {{ key: "{}" value {{ string_value: "{}" }} }}\n'
    return "".join(itertools.starmap(line.format, values.items()))


def _steps(*models: str) -> str:
    tensors = itertools.pairwise(["X", *(f"t{n}" for n in range(1, len(models))), "Y"])
    steps = "".join(
        f'  step {{ model_name: "{name}" model_version: -1\n'
        f'    input_map {{ key: "X" value: "{source}" }}\n'
        f'    output_map {{ key: "Y" value: "{target}" }} }}\n'
        for name, (source, target) in zip(models, tensors, strict=True)
    )
    return f"ensemble_scheduling {{\n{steps}}}\n"
