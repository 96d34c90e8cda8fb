"""predict, pack, download and cache. Each imports what it alone needs when it runs."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from lightning_clip.config.run import Config
from lightning_clip.utils.console import log
from lightning_clip.utils.digests import is_untouched, note_beside, source_lock
from lightning_clip.utils.errors import UserError, some, suggest
from lightning_clip.utils.files import check_writable
from lightning_clip.utils.versions import PARTS, PREFIX, all_versions

HASHED = re.compile(r"(\.|\d+-)?[0-9a-f]{32}(\.[a-z]+|\.tar\.gz)?")  # how we name what we cache
UNFINISHED = (".partial", ".download")


def run_predict(config: Config) -> None:
    from lightning_clip.pipeline import predict
    from lightning_clip.report.terminal import print_results

    if (results := predict(config)) is not None:
        print_results(results.run, results.metrics)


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
    from lightning_clip.embedding import captions
    from lightning_clip.methods.registry import check_methods, method_class
    from lightning_clip.models.backbone import load_backbone

    check_methods(config)
    if source := config.data.source:
        with source_lock(source, config.cache_dir):
            print(f"Data: {len(list_dataset(config).table):,} images")
    load_backbone(config.model, config.cache_dir).tokenize("a")  # which fetches the tokenizer
    print(f"Weights and tokenizer: {config.model.name}")
    if any("captions" in method_class(name).uses for name in config.methods):
        captions.download(config)
        print(f"Captioner: {config.blip.model}")
    if "coverage" in config.model_fields_set and (name := config.coverage.language_model):
        from lightning_clip.models.language import LanguageModel

        LanguageModel(name)
        print(f"Language model: {name}")


def run_cache(config: Config, clear: list[str] | None) -> None:
    for part in clear or []:
        if part not in PARTS:
            raise UserError(f"The cache has no part {part!r}. {suggest(part, PARTS)}")
    sizes, kept = {}, []
    for part in PARTS:
        if clear is not None and part in (clear or PARTS):
            for folder in all_versions(config.cache_dir, part):
                kept += _clear(folder)
        sizes[str(part)] = sum(map(_size, all_versions(config.cache_dir, part)))
    print(config.cache_dir)
    for name, size in (sizes | {"total": sum(sizes.values())}).items():
        print(f"  {name:<11}{tqdm.format_sizeof(size, 'B'):>8}")
    if kept:
        log.warning(
            "These may hold work of yours, so they are left for you to remove: %s.", some(kept)
        )


def _clear(folder: Path) -> list[Path]:
    """Remove what we wrote in a folder, and return the rest."""
    kept = []
    for path in sorted(folder.iterdir(), key=lambda path: path.name.startswith(".")):  # notes last
        if path.is_symlink():
            kept.append(path)
        elif not path.is_dir():
            if HASHED.fullmatch(path.name) or note_beside(path).exists():
                path.unlink()
            else:
                kept.append(path)
        elif _is_wholly_ours(path):
            shutil.rmtree(path)
        elif folder.parent.name == "datasets":  # a dataset is of use only if it is whole
            kept.append(path)
        else:
            kept += _clear(path)
    with suppress(OSError):  # it is not empty, or is the user's link to another disk
        folder.rmdir()
    return kept


def _is_wholly_ours(folder: Path) -> bool:
    if not HASHED.fullmatch(folder.name):
        return is_untouched(folder)
    is_old_mirror = folder.parent.match(f"remote/{PREFIX}1")  # whose copies had no notes
    return is_old_mirror or folder.suffix in UNFINISHED


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
