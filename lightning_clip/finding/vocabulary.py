"""The words that may name a cue: the built-in list and the user's own."""

from pathlib import Path

from lightning_clip.config.studies import DiagnoseConfig
from lightning_clip.utils.errors import UserError

BUILT_IN = Path(__file__).with_name("words.txt")
MAX_WORDS = 5000


def candidate_words(config: DiagnoseConfig) -> list[str]:
    words = list(config.words)
    if config.words_file or not words:
        words += _read_words(config.words_file or BUILT_IN)
    words = list(dict.fromkeys(words))
    if not 0 < len(words) <= MAX_WORDS:
        raise UserError(
            f"{config.words_file or 'diagnose.words'} gives {len(words):,} words. "
            f"List between 1 and {MAX_WORDS:,}, one a line."
        )
    return words


def _read_words(path: Path) -> list[str]:
    try:
        lines = map(str.strip, path.read_text(encoding="utf-8-sig").splitlines())
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Set diagnose.words_file to a UTF-8 text file."
        ) from error
    return [line for line in lines if line and not line.startswith("#")]
