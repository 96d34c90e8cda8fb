"""Tracing the image tower and the classifier, and joining the two."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from lightning_clip.methods.auto import in_effect
from lightning_clip.methods.base import Method, Queries
from lightning_clip.methods.dat import Dat
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.decisions import choices
from lightning_clip.serving.export.density import PlainDat
from lightning_clip.serving.probabilities import Probabilities
from lightning_clip.serving.unfamiliar import Unfamiliar
from lightning_clip.utils.errors import UserError

OPSET = 18
PIXELS, EMBEDDING = "pixels", "embedding"
EXAMPLES = 2  # in a traced batch; torch would take a size of 1 as fixed


class Head(nn.Module):
    """Unit embeddings [B, D] to the columns of `decide`, by the same code."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, embeddings: Tensor) -> dict[str, Tensor]:
        classifier = self.classifier
        scores = classifier.method.score(Queries(embeddings))
        outputs = {"prediction": choices(classifier, scores)}
        if probabilities := classifier.part(Probabilities):
            outputs["probabilities"] = probabilities(scores)
        outputs["scores"] = scores
        if unfamiliar := classifier.part(Unfamiliar):
            outputs["unfamiliar"] = unfamiliar(embeddings)
        return outputs


def trace_head(classifier: Classifier) -> ir.Model:
    head = Head(replace(classifier, method=_without_kernel(classifier.method)))
    example = torch.eye(EXAMPLES, classifier.width)
    return _trace(head, example, EMBEDDING, list(head(example)), "the classifier")


def trace_tower(encoder: nn.Module, shape: Sequence[int], name: str) -> ir.Model:
    example = torch.zeros(EXAMPLES, *shape, dtype=torch.uint8)
    return _trace(encoder, example, PIXELS, [EMBEDDING], name)


def join(tower: ir.Model, head: ir.Model) -> ir.Model:
    """It uses up both. `onnx.compose` would do the same, but only below 2 GB."""
    graph, outputs, nodes = tower.graph, list(head.graph.outputs), list(head.graph)
    weights = list(head.graph.initializers.values())
    head.graph.inputs[0].replace_all_uses_with(graph.outputs[0])
    head.graph.outputs.clear()
    head.graph.initializers.clear()
    head.graph.remove(nodes)
    for weight in weights:
        graph.register_initializer(weight)
    graph.extend(nodes)
    graph.outputs.extend([*outputs, graph.outputs.pop()])
    return tower


def _without_kernel(method: Method) -> Method:
    method = in_effect(method)
    return PlainDat.of(method) if isinstance(method, Dat) else method


def _trace(
    module: nn.Module, example: Tensor, given: str, outputs: list[str], name: str
) -> ir.Model:
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                module.eval(),
                (example,),
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"torch cannot turn {name} into ONNX: {cause}. Serve it with Predictor."
        ) from error
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
    _rename(program.model.graph, given, outputs)
    return program.model


def _rename(graph: ir.Graph, given: str, outputs: list[str]) -> None:
    """All else gets a prefix, since torch's names recur in the other half, and may be ours."""
    for node in graph.all_nodes():
        node.name = f"{given}/{node.name}"
    made = (value for node in graph.all_nodes() for value in node.outputs)
    for value in (*graph.initializers.values(), *made):
        value.name = value.name and f"{given}/{value.name}"  # an unused output has none
    for value, name in zip((*graph.inputs, *graph.outputs), (given, *outputs), strict=True):
        value.name = name


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own insides."""
    loggers = {
        logger: logger.level
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))
    }
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
