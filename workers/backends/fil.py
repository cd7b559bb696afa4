"""Runs an XGBoost, LightGBM or Treelite forest on the CPU, answering as Triton's FIL does."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import treelite

from ...core.config import Document
from ...core.errors import ConfigError, InvalidRequest
from ...core.messages import Result
from ...core.shapes import ANY
from ...core.tensor import Array
from ...repository.backends import FOREST_FILES
from ...repository.parameters import read_parameters
from ..scheduling.task import Task
from ..spec import InstanceSpec
from .arrays import ArrayBackend
from .signature import GraphTensor, check_graph, completed


class Forest:
    """A loaded forest, and what its parameters make of its scores."""

    def __init__(self, spec: InstanceSpec) -> None:
        settings = read_parameters(spec.config.document)
        self._model = _load(spec.model_file, settings)
        self._threads = settings.get("cpu_nthread", -1)
        self._threshold = settings.get("threshold", 0.5)
        wants_probabilities = settings.get("predict_proba", False)
        is_classifier = settings.get("output_class", settings.get("is_classifier", False))
        self._picks_class = is_classifier and not wants_probabilities
        #: The declared input and output, under Triton's names if the configuration has none.
        self.input = next(iter(spec.config.inputs), "input__0")
        self.output = next(iter(spec.config.outputs), "output__0")
        declared = spec.config.outputs.get(self.output)
        wants_one = declared is not None and declared.model_dims[-1:] == (1,)
        #: Whether a binary model's lone score, for class 1, is widened to both classes' scores.
        self._adds_class_zero = wants_probabilities and not wants_one
        self.features: int = self._model.num_feature

    def predict(self, rows: Array) -> Array:
        """One row of FP32 for each row of features."""
        scores = treelite.gtil.predict(self._model, rows, nthread=self._threads)
        _, targets, classes = scores.shape
        if self._picks_class:
            # As in Triton, the threshold applies to a lone score, and never to two classes' scores.
            scores = scores.argmax(axis=2) if classes > 1 else scores > self._threshold
        elif self._adds_class_zero and targets == classes == 1:
            scores = np.concatenate([1 - scores, scores], axis=2)
        return np.asarray(scores, np.float32).reshape(len(rows), math.prod(scores.shape[1:]))

    def tensors(self) -> tuple[dict[str, GraphTensor], dict[str, GraphTensor]]:
        """The forest's input and output. A trial prediction shows how wide the output is."""
        width = self.predict(np.zeros((1, self.features), np.float32)).shape[1]
        return (
            {self.input: GraphTensor("FP32", (ANY, self.features))},
            {self.output: GraphTensor("FP32", (ANY, width))},
        )


class ForestBackend(ArrayBackend[Array, Array]):
    """Owns a forest, whose input and output it has checked against the configuration."""

    def __init__(self, spec: InstanceSpec) -> None:
        super().__init__(spec)
        self._forest = Forest(spec)
        inputs, outputs = self._forest.tensors()
        output = self.config.outputs[self._forest.output]
        #: Whether the configuration leaves out the last dimension, of an output that has one value.
        self._is_flat = len(output.full_model_dims) == 1 and outputs[output.name].shape == (ANY, 1)
        if self._is_flat:
            outputs = {output.name: GraphTensor("FP32", (ANY,))}
        check_graph("the forest", self.config, inputs, outputs)

    def gather(self, tasks: list[Task]) -> Array:
        forest = self._forest
        rows = self.join_inputs(tasks)[forest.input]
        # Treelite would take the features that a short row lacks for missing values.
        if rows.shape[-1] != forest.features:
            raise InvalidRequest(
                f"{self.config}: input {forest.input!r} has shape {list(rows.shape)}, "
                f"but the forest takes rows of {forest.features} features"
            )
        return rows

    def compute(self, inputs: Array) -> Array:
        return self._forest.predict(inputs)

    def scatter(self, inputs: Array, outputs: Array, tasks: list[Task]) -> list[Result]:
        values = outputs.reshape(-1) if self._is_flat else outputs
        return self.split_outputs({self._forest.output: values}, tasks)


def completed_from_forest(spec: InstanceSpec) -> Document:
    return completed(spec.config, *Forest(spec).tensors())


def _load(path: Path, settings: dict[str, Any]) -> Any:
    by_name = {name: model_type for model_type, name in FOREST_FILES.items()}
    model_type = settings.get("model_type", by_name.get(path.name, "xgboost"))
    try:
        if model_type == "lightgbm":
            model = treelite.frontend.load_lightgbm_model(path)
            _check_lightgbm(path)
            return model
        if model_type == "treelite_checkpoint":
            return treelite.Model.deserialize(path)
        # XGBoost's default format has changed between releases, so the contents decide.
        with path.open("rb") as file:
            is_legacy = not file.read(64).lstrip().startswith(b"{")
        if is_legacy and model_type == "xgboost":
            return treelite.frontend.load_xgboost_model_legacy_binary(path)
        lenient = settings.get("xgboost_allow_unknown_field", False)
        return treelite.frontend.load_xgboost_model(
            path, format_choice="inspect", allow_unknown_field=lenient
        )
    except (treelite.TreeliteError, ValueError) as error:
        raise ConfigError(
            f"Treelite cannot load {path} as model_type {model_type!r}: {error}"
        ) from None


def _check_lightgbm(path: Path) -> None:
    """Refuses the files that Treelite loads without complaint, only to answer wrongly."""
    with path.open("rb") as file:
        for line in file:
            if line.startswith((b"end of trees", b"feature importances:")):  # Older files' ending.
                return
            key, _, values = line.partition(b"=")
            # A numerical split that takes zero for missing is 4, or 6 if it sends those left.
            if key == b"decision_type" and {b"4", b"6"}.intersection(values.split()):
                raise ConfigError(
                    f"{path} was trained with zero_as_missing, which Treelite ignores, so its "
                    "answers would be wrong; call LightGBM from a Python model"
                )
    raise ConfigError(f"{path} is cut short: it has no line 'end of trees'")
