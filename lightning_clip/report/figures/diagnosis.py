"""Writing the findings of `diagnose`: each with its figure and numbers, and one page of all."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from lightning_clip.analysis.diagnose.finding import Finding
from lightning_clip.config.run import Config
from lightning_clip.report.figures import errors, positions
from lightning_clip.report.figures.canvas import remove_figure, save_figure
from lightning_clip.report.figures.formats import FORMAT_VERSION, save_json, save_text
from lightning_clip.report.terminal import Screen
from lightning_clip.report.tracking import track

PAGE = "diagnose.html"
DRAW = {
    "words": errors.words,
    "rivalry": errors.rivalry,
    "pca": positions.pca,
    "modality_gap": positions.modality_gap,
    "distance_from_mean": positions.distance_from_mean,
    "mahalanobis": positions.mahalanobis,
}


def publish(findings: list[Finding], headline: str, config: Config, folder: Path) -> None:
    """To the disk, to W&B and to the terminal. None of it holds an image or a file name."""
    pictures = write_findings(findings, headline, Path(config.model.name).name, folder)
    with track(config, job="diagnose") as tracker:
        for name, path in pictures.items():
            tracker.plot(f"diagnose/{name}", path)
        tracker.files("diagnose", [folder / f"{finding.name}.json" for finding in findings])
    screen = Screen()
    screen.say(headline)
    for finding in findings:
        screen.say()
        screen.say(finding.title, "bold")
        screen.say(finding.sentence)
    screen.say()
    screen.say(f"Figures: {folder / PAGE}", wrap=False)


def write_findings(
    findings: list[Finding], headline: str, model: str, folder: Path
) -> dict[str, Path]:
    """Return the PNG file of each finding that has a figure."""
    pictures = {}
    for finding in findings:
        stem = folder / finding.name
        save_json(stem.with_suffix(".json"), vars(finding))
        if finding.numbers:
            pictures[finding.name] = save_figure(DRAW[finding.name], finding.numbers, stem)
        else:
            remove_figure(stem)
    templates = Environment(
        loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined
    )
    page = templates.get_template(f"{PAGE}.jinja").render(
        findings=findings,
        headline=headline,
        model=model,
        version=FORMAT_VERSION,
        pictures={name: b64encode(path.read_bytes()).decode() for name, path in pictures.items()},
    )
    save_text(folder / PAGE, page)
    return pictures
