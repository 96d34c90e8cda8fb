"""diagnose: figures that show why zero-shot fails."""

from pathlib import Path

from lightning_clip import pipeline
from lightning_clip.analysis.diagnose.diagnosis import diagnose, headline
from lightning_clip.analysis.diagnose.subject import Subject
from lightning_clip.analysis.diagnose.words import candidate_words
from lightning_clip.config.method_settings import make_method
from lightning_clip.config.run import Config
from lightning_clip.outputs import check_output, saving
from lightning_clip.report import tracking
from lightning_clip.report.diagnose.files import write_findings
from lightning_clip.report.diagnose.terminal import print_findings
from lightning_clip.report.diagnose.tracking import log_findings


def run(config: Config) -> None:
    words = candidate_words(config.diagnose)
    check_output(config, ["diagnose"])
    tracking.check(config)
    dat = make_method("dat", config.settings.get("dat", {}))
    splits = list(dict.fromkeys([*dat.pool, "val", config.data.evaluate]))
    data = pipeline.encode(config, [], splits)
    if data is None:
        return
    subject = Subject(data, config.data.evaluate, dat)
    findings = diagnose(subject, words, config.diagnose.word_prompts)
    summary = headline(subject)
    with saving(config, ["diagnose"], data) as (config, staged):
        write_findings(findings, summary, Path(config.model.name).name, staged / "diagnose")
    folder = config.output_dir / "diagnose"
    log_findings(findings, config, folder)
    print_findings(findings, summary, folder)
