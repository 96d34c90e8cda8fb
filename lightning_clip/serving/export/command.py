"""`export`: trace, check, and only then write the model and its description."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from lightning_clip import __version__
from lightning_clip.config.run import Config
from lightning_clip.data.shards.index import addresses, read_image
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.methods.auto import in_effect
from lightning_clip.methods.blip_clip import BlipClip
from lightning_clip.methods.registry import is_built_in, method_name
from lightning_clip.models.backbone import load_backbone
from lightning_clip.models.clip import ClipEncoder
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.classify import encode_images
from lightning_clip.serving.decisions import as_asked, statements
from lightning_clip.serving.export.recipe import describe_preprocessing, find_recipe
from lightning_clip.utils.console import log
from lightning_clip.utils.digests import digest_content, digest_json
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.files import PARTIAL, check_writable, would_be_lost
from lightning_clip.utils.importing import optional
from lightning_clip.utils.launchers import launched_place
from lightning_clip.utils.versions import EXPORT_VERSION

if TYPE_CHECKING:
    import onnx_ir as ir

LIBRARIES = ("onnx", "onnxscript", "onnxruntime")
MAX_INLINE = 2**31 - 2**26  # bytes of weights; with the graph, a file must stay under 2 GiB
OUTPUTS = {
    "prediction": "A place in `classes`, or -1 where the classifier abstains.",
    "probabilities": "One for each class.",
    "scores": "One for each class. They are not probabilities.",
    "unfamiliar": "Whether the image lies outside the training data.",
    "embedding": "The image's unit embedding.",
}
CHECKS = {
    "made_up_embeddings": "made-up embeddings on both sides of its decisions",
    "made_up_pictures": "made-up pictures",
    "given_images": "given images",
    "given_images_by_the_steps": "when Pillow resizes them",
}

Description = dict[str, Any]


def run(config: Config, classifier: Path, output: Path, images: list[str] | None) -> None:
    description = export_classifier(Classifier.load(classifier), output, images or [], config)
    if description is None:
        return
    for name, check in description["checks"].items():
        print(f"onnxruntime agrees on {check['agree']:,} of {check['inputs']:,} {CHECKS[name]}.")
    for statement in description["statements"]:
        print(statement)
    print(f"Outputs: {', '.join(description['outputs'])}")
    paths = [output.with_name(name) for name in description["files"]]
    megabytes = sum(path.stat().st_size for path in paths) / 1e6
    print(f"Model: {' and '.join(map(str, paths))} ({megabytes:,.0f} MB)")
    print(f"Classes and preprocessing: {_paths(output)[-1]}")


def export_classifier(
    classifier: Classifier, output: Path, images: Sequence[str], options: Config
) -> Description | None:
    """The description that it writes beside the model. Ranks other than 0 get None."""
    _check_method(classifier)
    _check_output(output)
    for library in LIBRARIES:
        optional(library, "export", " ".join(LIBRARIES))
    classifier = as_asked(classifier, options.decisions).to(torch.device("cpu"))
    config = classifier.config_with(options)
    trainer = config.trainer.model_copy(update={"precision": "32-true"})
    config = config.model_copy(update={"trainer": trainer})
    given = encode_images(config, images, classifier) if images else None
    if (place := launched_place()) and place.rank:
        return None

    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(PARTIAL, ".", output.parent) as folder:
        staged = _paths(Path(folder, output.name))
        description = _write_checked(classifier, config, given, staged[0])
        description["files"] = {p.name: digest_content(p) for p in staged if p.exists()}
        description["checksum"] = digest_json(description)
        staged[-1].write_text(json.dumps(description, indent=1) + "\n", "utf-8")
        _check_output(output)  # again: the work may have taken minutes
        for new, path in zip(staged, _paths(output), strict=True):
            new.replace(path) if new.exists() else path.unlink(missing_ok=True)
    return json.loads(_paths(output)[-1].read_bytes())


def _write_checked(
    classifier: Classifier, config: Config, given: Encoded | None, path: Path
) -> Description:
    from lightning_clip.serving.export import check, graph  # they import the optional libraries

    backbone = load_backbone(config.model, config.cache_dir, classifier.backbone)
    if given is None:  # else that has been done
        classifier.check_backbone(backbone.identity)
    log.info("Tracing the model.")
    head, head_path = graph.trace_head(classifier), path.with_suffix(".head")
    _save(head, head_path)
    rows = check.made_up_embeddings(classifier)
    checks = {}

    def compare(name: str, model: Path, inputs: Any, embeddings: torch.Tensor) -> None:
        checks[name] = check.compare(model, classifier, inputs, embeddings, CHECKS[name])

    compare("made_up_embeddings", head_path, rows.numpy(), rows)

    encoder = ClipEncoder(backbone, fast_path=False)
    shape = encoder.preprocess(Image.new("RGB", (64, 64))).shape
    pixels = check.made_up_pixels(shape)
    embeddings = encoder(pixels)
    model = graph.join(graph.trace_tower(encoder, shape, backbone.name), head)
    steps = describe_preprocessing(backbone, recipe := find_recipe(backbone))
    description = _describe(classifier, model, steps)
    model.metadata_props["lightning_clip"] = json.dumps(description)
    _save(model, path)
    del model, head, encoder, backbone  # onnxruntime is about to load the weights again

    compare("made_up_pictures", path, pixels.numpy(), embeddings)
    if given is not None:
        seen = (np.asarray(given.picture(row)).transpose(2, 0, 1) for row in given.table.index)
        compare("given_images", path, seen, given.embeddings)
        if recipe:
            files = map(read_image, addresses(given.table))
            seen = (recipe.pixels(file, steps["to_srgb"]) for file in files)
            counts = check.count_agreeing(path, classifier, seen, given.embeddings)
            checks["given_images_by_the_steps"] = counts
    return description | {"checks": checks}


def _describe(
    classifier: Classifier, model: "ir.Model", preprocessing: dict[str, Any]
) -> Description:
    """It names no path of this machine, and so not the backbone, which may be a local folder."""

    def form(value: "ir.Value") -> dict[str, Any]:
        shape = [size if isinstance(size, int) else "batch" for size in value.shape or ()]
        return {"type": value.dtype.numpy().name, "shape": shape}  # type: ignore[union-attr]

    outputs = {v.name: form(v) | {"meaning": OUTPUTS[v.name or ""]} for v in model.graph.outputs}
    said = statements(classifier)
    if "unfamiliar" not in outputs:
        said.append("It cannot flag unfamiliar images, since it holds nothing to compare with.")
    return {
        "format_version": EXPORT_VERSION,
        "lightning_clip": __version__,
        "method": method_name(classifier.method),
        "classes": classifier.classes,
        "statements": said,
        "preprocessing": preprocessing,
        "inputs": {value.name: form(value) for value in model.graph.inputs},
        "outputs": outputs,
    }


def _save(model: "ir.Model", path: Path) -> None:
    import onnx_ir as ir

    size = sum(v.const_value.nbytes for v in model.graph.initializers.values() if v.const_value)
    ir.save(
        model, path, "protobuf", external_data=_paths(path)[1].name if size > MAX_INLINE else None
    )


def _check_method(classifier: Classifier) -> None:
    classifier.check_images_suffice()
    method = in_effect(classifier.method)
    if isinstance(method, BlipClip) or not is_built_in(method):
        way = "classify" if "test captions" in method.uses else "Predictor"
        raise UserError(
            f"{method_name(method)} cannot be exported: only the built-in linear methods and DAT "
            f"can. Serve it with {way}, or export a classifier such as balanced."
        )


def _paths(output: Path) -> tuple[Path, Path, Path]:
    """The model, its weights if they are too large for it, and its description."""
    return output, output.with_name(f"{output.name}.data"), output.with_suffix(".json")


def _check_output(output: Path) -> None:
    """Only the files of an earlier export may be replaced, and only if they are unedited."""
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise UserError(f"{output}: the output is an ONNX file. Give a name that ends in .onnx.")
    check_writable(output.parent, "--output")
    *models, beside = _paths(output)
    ours = {}
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        earlier = json.loads(beside.read_bytes())
        if earlier.pop("checksum") == digest_json(earlier) and output.name in earlier["files"]:
            ours = earlier["files"]
    for path in (beside, *models):
        is_ours = ours and (
            path == beside or (path.is_file() and ours.get(path.name) == digest_content(path))
        )
        if path.is_symlink() or (path.exists() and not is_ours):
            raise would_be_lost(path, "--output")
