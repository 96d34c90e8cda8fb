"""diagnose: figures that show why zero-shot fails."""

from lightning_clip import pipeline
from lightning_clip.analysis.diagnose.diagnosis import diagnose, headline
from lightning_clip.analysis.diagnose.subject import Subject
from lightning_clip.analysis.diagnose.words import candidate_words
from lightning_clip.config.method_settings import make_method
from lightning_clip.config.run import Config
from lightning_clip.files import check_writable
from lightning_clip.report import tracking


def run(config: Config) -> None:
    words = candidate_words(config.diagnose)
    folder = config.output_dir / "diagnose"
    check_writable(folder, "output_dir")
    tracking.check(config)
    dat = make_method("dat", config.settings.get("dat", {}))
    data = pipeline.encode(
        config, [], list(dict.fromkeys([*dat.pool, "val", config.data.evaluate]))
    )
    if data is None:
        return
    subject = Subject(data, config.data.evaluate, dat)
    findings = diagnose(subject, words, config.diagnose.word_prompts)

    from lightning_clip.report.figures.diagnosis import publish

    publish(findings, headline(subject), config, folder)
