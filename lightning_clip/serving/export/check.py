"""Running an exported model under onnxruntime, against `decide`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from lightning_clip.methods.base import Queries
from lightning_clip.methods.parts.rows import generator
from lightning_clip.methods.storage import take_apart
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.decisions import decide
from lightning_clip.serving.export.graph import EMBEDDING
from lightning_clip.serving.unfamiliar import Unfamiliar
from lightning_clip.utils.console import progress
from lightning_clip.utils.errors import UserError

MIN_AGREEMENT = 0.999
MIN_CLOSE, TOLERANCE = 0.99, 1e-3  # not all, since DAT's density jumps where two neighbours tie
TIE = 1e-5  # between scores this close, rounding may decide
STARTS, HALVINGS = 512, 6
PICTURES, BATCH = 12, 16

Arrays = dict[str, np.ndarray]


def made_up_pixels(shape: Sequence[int]) -> Tensor:
    """uint8 [PICTURES, 3, H, W], from plain colours to fine noise."""
    source = generator(0)
    coarse = (torch.rand(1, 3, n**2, n**2, generator=source) for n in range(1, PICTURES + 1))
    return torch.cat(
        [255 * interpolate(x, tuple(shape[1:]), mode="bilinear") for x in coarse]
    ).byte()


def made_up_embeddings(classifier: Classifier) -> Tensor:
    """Unit rows with all kinds of outcome, and others close to both sides of each boundary.

    Made-up pictures would all be unfamiliar, and mostly of one class.
    """
    source, width = generator(0), classifier.width

    def drawn(rows: Tensor, spread: float) -> Tensor:
        chosen = normalize(rows[torch.randint(len(rows), (STARTS,), generator=source)].float())
        return chosen * spread * torch.rand(STARTS, 1, generator=source)

    kept = [t for t in take_apart(classifier.method)[1].values() if t.is_floating_point()]
    weights = [t.T for t in kept if t.ndim == 2 and len(t) >= width]  # [D or more, K]
    prompts = [t.reshape(-1, width) for t in kept if t.shape[-1:] == (width,)]
    own = torch.cat([t[:, :width].float() for t in (*weights, *prompts)])
    centres = part.centres if (part := classifier.part(Unfamiliar)) else own
    noise = torch.randn(STARTS, width, generator=source)
    points = normalize(drawn(centres, 3) + drawn(own, 1) - drawn(own, 1) + drawn(noise, 1))

    found = []
    for column in _outcomes(_ours(classifier, points)):
        ends = points.clone(), points.roll(1, 0)
        outcome = _ours(classifier, ends[0])[column]
        if (differ := outcome != np.roll(outcome, 1)).any():
            near, far, outcome = ends[0][differ], ends[1][differ], outcome[differ]
            for _ in range(HALVINGS):
                middle = normalize(near + far)
                is_near = torch.from_numpy(_ours(classifier, middle)[column] == outcome)[:, None]
                near, far = middle.where(is_near, near), far.where(is_near, middle)
            # A step back from each, or rounding alone could take it across.
            found += [normalize(2 * near - far), normalize(2 * far - near)]
    close = torch.cat([points[:0], *found])
    best = torch.tensor(_ours(classifier, close)["scores"]).topk(min(2, len(classifier.classes)))[0]
    return torch.cat([points, close[~torch.isclose(best[:, 0], best[:, -1], TIE, 0)]])


def compare(
    model: Path, classifier: Classifier, inputs: Iterable[np.ndarray], embeddings: Tensor, what: str
) -> dict[str, Any]:
    """Raise unless the model decides on each of the `inputs` as we do on its embedding."""
    theirs, ours = run_model(model, inputs, len(embeddings)), _ours(classifier, embeddings)
    agrees = _agreement(theirs, ours)
    if agrees.mean() < MIN_AGREEMENT:
        raise _unfaithful(f"decides otherwise on {(~agrees).sum():,} of {len(agrees):,} {what}")
    for name in theirs.keys() - _outcomes(ours):
        size = np.abs(ours[name].clip(-1e30, 1e30)).max(1, keepdims=True)
        is_close = np.isclose(theirs[name], ours[name], TOLERANCE, TOLERANCE * size).all(1)
        if is_close.mean() < MIN_CLOSE:
            raise _unfaithful(f"has other values in {name} for {(~is_close).sum():,} of the {what}")
    counts = {"inputs": len(agrees), "agree": int(agrees.sum())}
    counts["different_predictions"] = len(np.unique(ours["prediction"]))
    return counts | ({"unfamiliar": int(ours["unfamiliar"].sum())} if "unfamiliar" in ours else {})


def count_agreeing(
    model: Path, classifier: Classifier, inputs: Iterable[np.ndarray], embeddings: Tensor
) -> dict[str, Any]:
    """For `inputs` that are not quite those of the embeddings, so that near ties may differ."""
    agrees = _agreement(run_model(model, inputs, len(embeddings)), _ours(classifier, embeddings))
    return {"inputs": len(agrees), "agree": int(agrees.sum())}


def _agreement(theirs: Arrays, ours: Arrays) -> np.ndarray:
    return np.all([theirs[name] == ours[name] for name in _outcomes(ours)], 0)


def run_model(model: Path, inputs: Iterable[np.ndarray], count: int) -> Arrays:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # its types have no common base
        raise _unfaithful(f"does not load ({str(error).splitlines()[0]})") from error
    (given,), names = session.get_inputs(), [output.name for output in session.get_outputs()]
    parts = []
    with progress("Checking", count, "input", delay=3) as bar:
        for batch in _batches(iter(inputs), count):
            parts.append(session.run(names, {given.name: batch}))
            bar.update(len(batch))
    return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))


def _batches(inputs: Iterator[np.ndarray], count: int) -> Iterator[np.ndarray]:
    """Of several sizes, which shows that none is built in."""
    sizes = chain([1, 3], repeat(BATCH))
    while size := min(next(sizes), count):
        yield np.stack([next(inputs) for _ in range(size)])
        count -= size


def _ours(classifier: Classifier, embeddings: Tensor) -> Arrays:
    """The table of `classify`, in the form of the model's outputs."""
    table = decide(classifier, map(Queries, embeddings.split(STARTS)))
    return {
        "prediction": pd.Index(classifier.classes).get_indexer(table["prediction"]),
        "probabilities": table.filter(regex="^probability:").to_numpy(),
        "scores": table.filter(regex="^score:").to_numpy(),
        EMBEDDING: embeddings.numpy(),
    } | ({"unfamiliar": table["unfamiliar"].to_numpy()} if "unfamiliar" in table else {})


def _outcomes(outputs: Arrays) -> list[str]:
    return [name for name in ("prediction", "unfamiliar") if name in outputs]


def _unfaithful(fault: str) -> UserError:
    return UserError(
        f"Under onnxruntime {onnxruntime.__version__}, the exported model {fault}, so it was not "
        "written. Upgrade torch, onnxscript and onnxruntime, or serve it with Predictor."
    )
