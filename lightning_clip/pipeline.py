"""The main job.

folder, table or official dataset -> shards -> frozen CLIP and BLIP, on every device -> cache
cache and prompts -> method.fit(train, val) -> method.score(test) -> accuracies -> files and W&B
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_clip.config.run import Config
from lightning_clip.data.locations import public
from lightning_clip.embedding.embedded import Encoded, Run
from lightning_clip.embedding.images import encode_dataset
from lightning_clip.embedding.passes import single_device_trainer
from lightning_clip.embedding.prepare import in_shards, list_images, refuse_leaks
from lightning_clip.embedding.texts import check_prompts
from lightning_clip.methods.base import Method
from lightning_clip.methods.registry import check_methods, make_method
from lightning_clip.metrics.audit import check_audit
from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.models.backbone import load_backbone
from lightning_clip.report import tracking
from lightning_clip.report.folder import check_output, saving
from lightning_clip.report.results import log_run, run_files, write_config, write_results
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.module import score


@dataclass(frozen=True)
class Results:
    run: Run
    metrics: dict[str, Any]  # the content of metrics.json
    classifiers: dict[str, Classifier]


def predict(config: Config) -> Results | None:
    """Score the config's methods and save the results. Ranks other than 0 get None."""
    split = config.data.evaluate
    methods = {name: make_method(name, config.settings.get(name, {})) for name in config.methods}
    refuse_leaks(methods.values(), split)
    parts = run_files(methods)
    check_output(config, parts)
    tracking.check(config)

    data = encode(config, list(methods.values()), [split])
    if data is None:
        return None

    trainer = single_device_trainer(config.trainer)
    scores = {}
    for name, method in methods.items():
        method.fit(data.prompts, data.pool(method))
        scores[name] = score(method, data.batches(method, split), trainer)

    run = Run(_resolved(config, data, methods), data, methods, scores)
    metrics = evaluate(run)
    classifiers = {name: Classifier.of(run, name) for name in methods}
    with saving(run.config, parts, data) as (placed, staged):
        run = replace(run, config=placed)
        write_config(placed, staged)
        write_results(run, metrics, staged)
        for name, classifier in classifiers.items():
            classifier.save(staged / "classifiers" / name)
    log_run(run, metrics)
    return Results(run, metrics, classifiers)


def encode(config: Config, methods: Sequence[Method], splits: Sequence[str]) -> Encoded | None:
    """Encode `splits` and the methods' pools, on every device. Ranks other than 0 get None."""
    check_methods(config)
    listed = list_images(config, methods)
    check_audit(config, listed.table)
    backbone = load_backbone(config.model, config.cache_dir)  # before the images, which take long
    check_prompts(listed.task, backbone)
    dataset = in_shards(listed, config, methods, splits)
    return encode_dataset(config, dataset, backbone, _captioned_splits(methods, splits))


def _captioned_splits(methods: Sequence[Method], scored: Sequence[str]) -> set[str]:
    pools = [split for method in methods if "captions" in method.uses for split in method.pool]
    votes_by_caption = any("test captions" in method.uses for method in methods)
    return {*pools, *(scored if votes_by_caption else ())}


def _resolved(config: Config, data: Encoded, methods: dict[str, Method]) -> Config:
    """The config with the task, settings and precision that ran, less the secrets in URLs."""
    urls = config.data.model_dump(include={"root", "metadata", "url"}, exclude_none=True)
    changes = {
        "data": config.data.model_copy(update={name: public(url) for name, url in urls.items()}),
        "task": data.task,
        "settings": config.settings | {name: method.settings() for name, method in methods.items()},
        "trainer": config.trainer.model_copy(update={"precision": data.precision}),
    }
    if data.captions is not None and config.trainer.precision == "auto":  # BLIP ran in float32
        changes["blip"] = config.blip.model_copy(update={"precision": "32-true"})
    return config.model_copy(update=changes)
