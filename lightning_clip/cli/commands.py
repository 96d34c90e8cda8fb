"""predict, pack and download. Each imports what it alone needs when it runs."""

from pathlib import Path

from lightning_clip.config.run import Config
from lightning_clip.utils.digests import source_lock
from lightning_clip.utils.errors import GateError
from lightning_clip.utils.files import check_writable


def run_predict(config: Config) -> None:
    from lightning_clip.pipeline import predict
    from lightning_clip.report.gate import print_verdict
    from lightning_clip.report.terminal import print_results

    if (results := predict(config)) is not None:
        print_results(results.run, results.metrics)
        print_verdict(results.metrics)
        results.raise_failures()
        if results.passed is False:
            raise GateError


def run_pack(config: Config, output: Path) -> None:
    from lightning_clip.data.load import listing_to_pack
    from lightning_clip.data.shards.write import export

    check_writable(output.resolve().parent, "--output")
    with source_lock(config.data.source, config.cache_dir):
        listing = listing_to_pack(config)
    counts = export(listing, output.resolve(), config.data)
    megabytes = sum((output / name).stat().st_size for name in counts) / 1e6
    print(
        f"Packed {sum(counts.values()):,} images into {len(counts):,} shards "
        f"({megabytes:,.1f} MB) in {output}"
    )


def run_download(config: Config) -> None:
    from lightning_clip.data.load import list_dataset
    from lightning_clip.methods.lineup import Lineup
    from lightning_clip.methods.registry import check_methods
    from lightning_clip.models.backbone import load_backbone
    from lightning_clip.models.blip import BlipFiles

    check_methods(config)
    if source := config.data.source:
        with source_lock(source, config.cache_dir):
            print(f"Data: {len(list_dataset(config).table):,} images")
    load_backbone(config.model, config.cache_dir).tokenize("a")  # which fetches the tokenizer
    print(f"Weights and tokenizer: {config.model.name}")
    if any("captions" in method.uses for method in Lineup(config).named):
        BlipFiles(config.blip.model)
        print(f"Captioner: {config.blip.model}")
    if "coverage" in config.model_fields_set and (name := config.coverage.language_model):
        from lightning_clip.models.language import LanguageModel

        LanguageModel(name)
        print(f"Language model: {name}")
