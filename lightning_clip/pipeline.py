"""The main job.

folder, table or official dataset -> shards -> frozen CLIP and BLIP, on every device -> cache
cache and prompts -> method.fit(train, val) -> method.score(test) -> accuracies -> files and W&B
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from lightning_clip.config.run import Config
from lightning_clip.data.dataset import Dataset
from lightning_clip.data.locations import public
from lightning_clip.data.vectors import open_vectors
from lightning_clip.embedding import captions, hardware
from lightning_clip.embedding.ahead import encode_ahead
from lightning_clip.embedding.encoded import Encoded, Run
from lightning_clip.embedding.given import check_model, read_dataset
from lightning_clip.embedding.images import encode_dataset
from lightning_clip.embedding.passes import single_device_trainer
from lightning_clip.embedding.prepare import check_split, describe, in_shards, list_images
from lightning_clip.embedding.texts import check_prompts
from lightning_clip.finding.found import Found, find_groups, with_found
from lightning_clip.finding.vocabulary import own_words
from lightning_clip.methods.base import Method
from lightning_clip.methods.lineup import Lineup, joined_failures
from lightning_clip.methods.registry import check_methods
from lightning_clip.methods.running import seeded
from lightning_clip.metrics.audit import check_audit
from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.metrics.gate import check_gate
from lightning_clip.models.backbone import Backbone, load_backbone
from lightning_clip.report import tracking
from lightning_clip.report.folder import check_output, saving
from lightning_clip.report.labelling import write_tables
from lightning_clip.report.results import log_run, run_files, write_config, write_results
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.fitting import deciding, with_decisions
from lightning_clip.serving.module import score
from lightning_clip.serving.set_aside import SetAside, aside_splits, with_set_aside
from lightning_clip.serving.training import TrainingImages, training_splits
from lightning_clip.serving.trying import add_figures, gate_verdict
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some


@dataclass(frozen=True)
class Results:
    run: Run
    metrics: dict[str, Any]  # the content of metrics.json
    classifiers: dict[str, Classifier]  # those that were saved
    failures: dict[str, UserError]  # of methods that have no scores, or no classifier
    found: Found | None = None  # the groups that the run found by itself, if it searched

    @property
    def passed(self) -> bool | None:
        """Whether the run keeps to the limits of its config's `gate`. None if it has none."""
        return gate["passed"] if (gate := self.metrics["gate"]) else None

    def raise_failures(self) -> None:
        if self.failures:
            folder = self.run.config.output_dir
            ending = f"The other results are saved in {folder}."
            if old := [name for name in self.failures if (folder / "classifiers" / name).exists()]:
                ending += f" There, the classifier of {some(old)} is from an earlier run."
            raise joined_failures(self.failures, ending)


def predict(
    config: Config, backbone: Backbone | None = None, labelling: bool = True
) -> Results | None:
    """Score the config's methods and save the results. Ranks other than 0 get None.

    A `backbone` is the config's model, if the caller has it from `check`. Without `labelling`, no
    tables to fill in are written.
    """
    lineup = _checked_lineup(config)
    pools, splits = lineup.pools(), [config.data.evaluate]
    data = encode(
        config,
        lineup.named,
        splits,
        pools | aside_splits(config),
        backbone,
        lambda dataset: SetAside.draw(dataset.table, dataset.task, config, pools),
    )
    if data is None:
        return None

    data, aside = with_set_aside(data, config, pools, [data.embeddings])
    fitted, scores = fit_and_score(lineup, data, config)
    scores |= data.column_scores(config.data.evaluate)
    run = Run(_resolved(config, data, lineup.methods), data, fitted, scores)
    classifiers = _savable_classifiers(lineup, run, aside)
    found, metrics = with_groups(run, evaluate(run))
    add_figures(metrics, run, classifiers, aside, found)
    if lineup.failures:
        metrics["failures"] = {name: str(error) for name, error in lineup.failures.items()}
    metrics["gate"] = gate_verdict(metrics, run, classifiers, found)

    with saving(run.config, run_files(classifiers), data) as (placed, staged):
        run = replace(run, config=placed)
        metrics["labelling"] = write_tables(run) if labelling else {}
        write_config(placed, staged)
        write_results(run, metrics, staged, found=found)
        for name, classifier in classifiers.items():
            classifier.save(staged / "classifiers" / name)
    log_run(run, metrics)
    return Results(run, metrics, classifiers, lineup.failures, found)


def encode(
    config: Config,
    methods: Sequence[Method],
    splits: Sequence[str],
    more_pools: Iterable[str] = (),
    backbone: Backbone | None = None,
    check_rows: Callable[[Dataset], object] = lambda _: None,
) -> Encoded | None:
    """Encode the scored `splits` and the pools, on every device. Ranks other than 0 get None.

    `check_rows` may refuse the data once its splits are known, before any image is encoded.
    """
    listed, backbone = _checked_inputs(config, methods, backbone, describes=backbone is None)
    needed = {*splits, *more_pools, *(split for method in methods for split in method.pool)}

    def check_all(dataset: Dataset) -> None:
        check_split(dataset, config, methods)
        check_rows(dataset)

    if captioned := _captioned_splits(methods, splits):
        captions.check(config, backbone)
    if not config.data.embeddings:
        encode_ahead(config, listed, needed, backbone, check_all)
    check_all(dataset := in_shards(listed, config, needed))
    if path := config.data.embeddings:
        return read_dataset(config, dataset, backbone, path)
    return encode_dataset(config, dataset, backbone, captioned)


def check(config: Config, backbone: Backbone | None) -> tuple[Dataset, Backbone]:
    """Refuse all that `predict` would before it reads an image. Returns the data's rows too."""
    return _checked_inputs(config, _checked_lineup(config).named, backbone, describes=True)


def _checked_lineup(config: Config) -> Lineup:
    lineup = Lineup(config)
    own_words(config.diagnose)  # for found groups' names; a bad file is refused here
    check_gate(config, [*lineup.methods, *lineup.added])
    deciding(config.decisions, lineup.methods)
    check_output(config, run_files(lineup.methods))
    tracking.check(config)
    return lineup


def _checked_inputs(
    config: Config, methods: Sequence[Method], backbone: Backbone | None, describes: bool
) -> tuple[Dataset, Backbone]:
    """The quickest checks first."""
    check_methods(config)
    listed = list_images(config, methods)
    check_audit(config, listed.table, listed.task.bins | listed.audit_bins)
    config.decisions.check_classes(listed.task.classes)
    if describes:
        describe(listed, config)
    backbone = backbone or load_backbone(config.model, config.cache_dir)
    check_prompts(listed.task, backbone)
    if path := config.data.embeddings:
        check_model(open_vectors(path), path, backbone, config.cache_dir)
    else:
        hardware.precision(config.trainer, backbone)  # refuses one that cannot run
    return listed, backbone


def fit_and_score(
    lineup: Lineup, data: Encoded, config: Config
) -> tuple[dict[str, Method], dict[str, Tensor]]:
    """The methods that get through both, and their scores."""
    trainer = single_device_trainer(config.trainer)
    fitted, scores = {}, {}
    for name, unfitted in list(lineup.methods.items()):
        with lineup.attempt(name):
            method = lineup.fit(name, data.prompts, data.pool(unfitted))
            batches = data.batches(method, config.data.evaluate)
            with seeded(method, config.seed):
                scores[name] = score(method, batches, trainer, len(data.task.classes))
            fitted[name] = method
    if lineup.left_out:
        log.warning(lineup.about_left_out())
    if not scores:
        raise joined_failures(lineup.failures)
    return fitted, scores


def with_groups(run: Run, metrics: dict[str, Any]) -> tuple[Found | None, dict[str, Any]]:
    """The search is an extra, so no fault in it may cost the run its results."""
    try:
        found = find_groups(run)
        return found, with_found(metrics, run, found)
    except Exception as error:
        log.warning("The search for groups failed, and the run goes on without it: %s", error)
        return None, with_found(metrics, run, None)


def _savable_classifiers(lineup: Lineup, run: Run, aside: SetAside | None) -> dict[str, Classifier]:
    classifiers, training = {}, cache(partial(TrainingImages, run.data))
    deciders = deciding(run.config.decisions, lineup.methods, lineup.added)
    for name in run.methods:
        with lineup.attempt(name, is_scored=True):
            classifier = Classifier.of(run, name)
            classifier.check_saving()
            classifier = with_decisions(classifier, run.data, aside, name in deciders)
            splits = training_splits(classifier.method, run.data, run.config.data.evaluate)
            classifiers[name] = training(splits).remembered_by(classifier)
    return classifiers


def _captioned_splits(methods: Sequence[Method], scored: Sequence[str]) -> set[str]:
    pools = [split for method in methods if "captions" in method.uses for split in method.pool]
    votes_by_caption = any("test captions" in method.uses for method in methods)
    return {*pools, *(scored if votes_by_caption else ())}


def _resolved(config: Config, data: Encoded, methods: dict[str, Method]) -> Config:
    """The config as it ran, with all that was left open filled in, less the secrets in URLs."""
    urls = config.data.model_dump(include={"root", "metadata", "url"}, exclude_none=True)
    changes = {
        "data": config.data.model_copy(update={name: public(url) for name, url in urls.items()}),
        "task": data.task,
        "methods": list(methods),
        "settings": config.settings | {name: method.settings() for name, method in methods.items()},
        "trainer": config.trainer.model_copy(update={"precision": data.precision}),
    }
    if data.audit_bins:
        changes["task"] = data.task.replace(bins=data.task.bins | data.audit_bins)
    if data.captions is not None and config.trainer.precision == "auto":  # BLIP ran in float32
        changes["blip"] = config.blip.model_copy(update={"precision": "32-true"})
    return config.model_copy(update=changes)
