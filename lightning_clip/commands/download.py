"""Fetch a config's data, weights and tokenizers, so that a later run needs no network."""

from lightning_clip import captioning
from lightning_clip.config.method_settings import method_class
from lightning_clip.config.run import Config
from lightning_clip.data.load import list_dataset
from lightning_clip.digests import source_lock
from lightning_clip.models.backbones.base import load_backbone


def run(config: Config) -> None:
    if source := config.data.source:
        with source_lock(source, config.cache_dir):
            print(f"Data: {len(list_dataset(config).table):,} images")
    load_backbone(config.model, config.cache_dir).tokenize("a")  # which fetches the tokenizer
    print(f"Weights and tokenizer: {config.model.name}")
    if any("captions" in method_class(name).uses for name in config.methods):
        captioning.download(config)
        print(f"Captioner: {config.blip.model}")
    if "coverage" in config.model_fields_set and (name := config.coverage.language_model):
        from lightning_clip.models.language import LanguageModel

        LanguageModel(name)
        print(f"Language model: {name}")
