"""diagnose: where a method fails, what to do about it, and why it fails."""

from base64 import b64encode
from datetime import date
from pathlib import Path

from lightning_clip import pipeline
from lightning_clip.config.run import Config
from lightning_clip.data.locations import last_part
from lightning_clip.finding.naming import Namer
from lightning_clip.finding.vocabulary import OWN, Vocabulary, own_words
from lightning_clip.methods.registry import make_method
from lightning_clip.report import found, page, terminal, tracking, wording
from lightning_clip.report.canvas import save_figure
from lightning_clip.report.folder import check_output, saving
from lightning_clip.report.formatting import Screen
from lightning_clip.report.templating import stylesheet, template
from lightning_clip.studies.diagnose import figures, positions
from lightning_clip.studies.diagnose.fixes import NAMED, PLAIN, fixes
from lightning_clip.studies.diagnose.mistakes import error_words, one_answer, rivalry
from lightning_clip.studies.diagnose.subject import Finding, Subject, require_labels
from lightning_clip.studies.diagnose.trial import Trial, explained_method, lineup_of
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
FIGURES = [f"{name}.{kind}" for name in DRAW for kind in ("json", "pdf", "png")]
FILES = in_folder("diagnose", PAGE, PLAIN, NAMED, *FIGURES)
GROUPS_LISTED, GROUPS_PICTURED = 8, 2


def run(config: Config) -> None:
    has_own_words, explained = bool(own_words(config.diagnose)), explained_method(config)
    lineup = lineup_of(config, [explained])
    check_output(config, FILES)
    tracking.check(config)
    dat = make_method("dat", config.settings.get("dat", {}))
    pools = [*dat.pool, "train", "val"]
    data = pipeline.encode(config, lineup.named, [config.data.evaluate], pools)
    if data is None:
        return
    require_labels(data, config.data.evaluate)

    namer = Namer(data, config)
    trial = Trial.of(config, data, explained, fixes(config, data, explained, namer))
    subject = Subject(trial.run, explained, dat, trial.found)
    findings = diagnose(subject, namer.vocabulary.only(OWN) if has_own_words else namer.vocabulary)

    with saving(config, FILES, data) as (config, staged):
        folder = config.output_dir / "diagnose"
        write_files(trial, findings, folder, staged / "diagnose")
    log_findings(findings, config, folder)
    print_findings(trial, findings[0], folder)


def diagnose(subject: Subject, words: Vocabulary) -> list[Finding]:
    return [
        error_words(subject.run, subject.method, words),
        rivalry(subject),
        positions.pca(subject),
        positions.modality_gap(subject),
        positions.distance_from_mean(subject),
        positions.mahalanobis(subject),
    ]


def notes(trial: Trial) -> list[str]:
    """What a reader needs to know before the tables."""
    named = [
        f"“(named)” marks a method that was told the cue is {fix.cue}, as in {fix.file}."
        for fix in trial.advice.fixes
        if fix.words
    ]
    return [*filter(None, [one_answer(trial.metrics, trial.advice.model)]), *named]


def write_files(trial: Trial, findings: list[Finding], folder: Path, staged: Path) -> None:
    """Into `staged`, from where they will move to `folder`."""
    pictures = {}
    for finding in findings:
        stem = staged / finding.name
        save_json(stem.with_suffix(".json"), vars(finding))
        if finding.numbers:
            png = save_figure(DRAW[finding.name], finding.numbers, stem)
            pictures[finding.name] = b64encode(png.read_bytes()).decode()
    for fix in trial.advice.fixes:
        save_text(staged / fix.file, fix.text)
    save_text(staged / PAGE, render(trial, findings, pictures, folder))


def render(trial: Trial, findings: list[Finding], pictures: dict[str, str], folder: Path) -> str:
    run, metrics, advice = trial.run, trial.metrics, trial.advice
    config, order = run.config, [advice.model, *advice.rivals]
    images = run.shows_images
    return template(PAGE, Path(__file__).parent).render(
        metrics=metrics,
        methods=metrics["methods"],
        baseline=advice.model,
        order=order,
        answer=advice,
        here=folder,
        gaps=None,
        notes=notes(trial),
        found=found.section(metrics, order, run.data, trial.found if images else None),
        lowest=wording.lowest_groups(metrics, advice.model, GROUPS_LISTED),
        gallery=page.gallery_of(run, metrics, trial.found, GROUPS_PICTURED) if images else None,
        findings=findings,
        pictures=pictures,
        source=[last_part(config.data.source or ""), last_part(config.model.name), date.today()],
        style=stylesheet(),
        version=REPORTS_VERSION,
    )


def print_findings(trial: Trial, words: Finding, folder: Path) -> None:
    """The geometry needs its figures, so it is left to the page."""
    screen, advice = Screen(), trial.advice
    screen.say(f"Where {advice.model} fails: accuracy (%), with 95% intervals", "bold")
    terminal.print_groups(screen, advice)
    if trial.metrics["found_groups"] == {}:
        screen.say(wording.about_found(trial.metrics))
    for note in notes(trial):
        screen.say(note)
    screen.say()
    screen.say("What to do", "bold")
    for step in advice.steps(folder):
        screen.say(step.text)
        if step.code:
            screen.say(f"  {step.code}", wrap=False)  # so that it can be copied
            screen.say(advice.fixes[0].about)
    screen.say()
    screen.say(words.title, "bold")
    screen.say(words.sentence)
    screen.say()
    contents = "some" if trial.run.shows_images else "none"
    screen.say(f"More on why: {folder / PAGE} (it contains {contents} of your images)", wrap=False)


def log_findings(findings: list[Finding], config: Config, folder: Path) -> None:
    """The page and the configs stay here, since they hold images and paths."""
    plots = {f"diagnose/{f.name}": folder / f"{f.name}.png" for f in findings if f.numbers}
    numbers = [folder / f"{finding.name}.json" for finding in findings]
    tracking.send(config, tracking.Entry("diagnose", plots=plots, artifacts={"diagnose": numbers}))
