"""coverage: how well pretraining text covers the class names."""

from collections.abc import Iterator
from pathlib import Path

from lightning_clip.analysis.coverage.corpus import corpus_files, read_captions
from lightning_clip.analysis.coverage.measures import (
    Measure,
    card_measure,
    corpus_measure,
    language_model_measure,
)
from lightning_clip.analysis.coverage.ranking import coverage_table, rare_classes
from lightning_clip.analysis.coverage.term_counts import count_terms
from lightning_clip.analysis.coverage.terms import task_terms
from lightning_clip.config.run import Config
from lightning_clip.data.load import list_dataset
from lightning_clip.digests import source_lock
from lightning_clip.errors import UserError
from lightning_clip.outputs import check_output, saving
from lightning_clip.report.coverage.files import write_coverage
from lightning_clip.report.coverage.terminal import print_coverage


def run(config: Config) -> None:
    check_output(config, ["coverage"])
    task = config.task
    if not task.classes:
        with source_lock(config.data.source, config.cache_dir):
            task = list_dataset(config).task
    terms = task_terms(task, config.coverage)
    measures = list(_measures(config, list(terms.kinds)))
    if not measures:
        raise UserError(
            "There is nothing to measure by. Set coverage.corpus, coverage.card or "
            "coverage.language_model."
        )
    table = coverage_table(terms, measures)
    rare = rare_classes(terms, measures, config.coverage.rarer_by)
    with saving(config.model_copy(update={"task": task}), ["coverage"]) as (config, staged):
        write_coverage(table, measures, rare, staged / "coverage")
    print_coverage(table, measures, rare, config.output_dir / "coverage")


def _measures(config: Config, terms: list[str]) -> Iterator[Measure]:
    """Paths are checked first. The corpus is read last, so that no later fault wastes that work."""
    options = config.coverage
    files = corpus_files(options.corpus) if options.corpus else []
    if options.card:
        yield card_measure(terms, options.card)
    if files:
        next(read_captions(files, options.caption_field), None)  # finds a wrong column at once
    if options.language_model:  # the only measure that needs torch
        from lightning_clip.devices.hardware import device_type
        from lightning_clip.models.language import LanguageModel

        model = LanguageModel(options.language_model, device_type(config.trainer))
        found = model.log_probabilities(options.prefix, terms, options.batch_size)
        source = f"{Path(options.language_model).name}, after {options.prefix!r}"
        yield language_model_measure(terms, found, source)
    if files:
        counts, captions = count_terms(terms, read_captions(files, options.caption_field))
        if not captions:
            raise UserError(f"{options.corpus} holds no captions. Correct coverage.corpus.")
        yield corpus_measure(terms, counts, captions)
