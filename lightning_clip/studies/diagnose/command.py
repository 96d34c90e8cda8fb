"""diagnose: why zero-shot fails, as a page, as sentences and in W&B."""

from base64 import b64encode
from pathlib import Path

from lightning_clip import pipeline
from lightning_clip.config.run import Config
from lightning_clip.finding.vocabulary import OWN, Vocabulary, own_words
from lightning_clip.methods.registry import make_method
from lightning_clip.report import tracking
from lightning_clip.report.canvas import save_figure
from lightning_clip.report.folder import check_output, saving
from lightning_clip.report.formatting import Screen, templates
from lightning_clip.studies.diagnose import figures, positions
from lightning_clip.studies.diagnose.mistakes import error_words, rivalry
from lightning_clip.studies.diagnose.subject import MIN_IMAGES, Finding, Subject
from lightning_clip.utils.ownership import in_folder
from lightning_clip.utils.save import save_json, save_text
from lightning_clip.utils.versions import REPORTS_VERSION

PAGE = "diagnose.html"
DRAW = {
    "words": figures.words,
    "rivalry": figures.rivalry,
    "pca": figures.pca,
    "modality_gap": figures.modality_gap,
    "distance_from_mean": figures.distance_from_mean,
    "mahalanobis": figures.mahalanobis,
}
FILES = in_folder(
    "diagnose", PAGE, *(f"{n}.{kind}" for n in DRAW for kind in ("json", "pdf", "png"))
)


def run(config: Config) -> None:
    own = own_words(config.diagnose)
    check_output(config, FILES)
    tracking.check(config)
    dat = make_method("dat", config.settings.get("dat", {}))
    splits = list(dict.fromkeys([*dat.pool, "val", config.data.evaluate]))
    data = pipeline.encode(config, [], splits)
    if data is None:
        return
    subject = Subject(data, config.data.evaluate, dat)
    words = Vocabulary.of(data, config.diagnose)
    findings = diagnose(subject, words.only(OWN) if own else words)
    summary = headline(subject)
    with saving(config, FILES, data) as (config, staged):
        write_findings(findings, summary, Path(config.model.name).name, staged / "diagnose")
    folder = config.output_dir / "diagnose"
    log_findings(findings, config, folder)
    print_findings(findings, summary, folder)


def diagnose(subject: Subject, words: Vocabulary) -> list[Finding]:
    return [
        error_words(subject.data, words),
        rivalry(subject),
        positions.pca(subject),
        positions.modality_gap(subject),
        positions.distance_from_mean(subject),
        positions.mahalanobis(subject),
    ]


def headline(subject: Subject) -> str:
    accuracy, worst = subject.accuracy, subject.worst
    kind = "group" if subject.task.attributes else "class"
    if accuracy[worst] > min(accuracy.values()):
        kind += f" with {MIN_IMAGES} images or more"
    return (
        f"Zero-shot's worst {kind} is {subject.names[worst]}: {accuracy[worst]:.1%} of its "
        f"{len(subject.members[worst]):,} {subject.split} images are right."
    )


def write_findings(findings: list[Finding], headline: str, model: str, folder: Path) -> None:
    pictures = {}
    for finding in findings:
        stem = folder / finding.name
        save_json(stem.with_suffix(".json"), vars(finding))
        if finding.numbers:
            png = save_figure(DRAW[finding.name], finding.numbers, stem)
            pictures[finding.name] = b64encode(png.read_bytes()).decode()
    template = templates(Path(__file__).parent).get_template(PAGE)
    page = template.render(
        findings=findings,
        headline=headline,
        model=model,
        version=REPORTS_VERSION,
        pictures=pictures,
    )
    save_text(folder / PAGE, page)


def print_findings(findings: list[Finding], headline: str, folder: Path) -> None:
    screen = Screen()
    screen.say(headline)
    for finding in findings:
        screen.say()
        screen.say(finding.title, "bold")
        screen.say(finding.sentence)
    screen.say()
    screen.say(f"Figures: {folder / PAGE}", wrap=False)


def log_findings(findings: list[Finding], config: Config, folder: Path) -> None:
    plots = {f"diagnose/{f.name}": folder / f"{f.name}.png" for f in findings if f.numbers}
    numbers = [folder / f"{finding.name}.json" for finding in findings]
    tracking.send(config, tracking.Entry("diagnose", plots=plots, artifacts={"diagnose": numbers}))
