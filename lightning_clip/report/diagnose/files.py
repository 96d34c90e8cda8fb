"""Writing the findings of `diagnose`: each with its figure and numbers, and one page of all."""

from base64 import b64encode
from pathlib import Path

from lightning_clip.analysis.diagnose.finding import Finding
from lightning_clip.report.canvas import save_figure
from lightning_clip.report.diagnose import error_figures, position_figures
from lightning_clip.report.formats import FORMAT_VERSION, save_json, save_text
from lightning_clip.report.pages import templates

PAGE = "diagnose.html"
DRAW = {
    "words": error_figures.words,
    "rivalry": error_figures.rivalry,
    "pca": position_figures.pca,
    "modality_gap": position_figures.modality_gap,
    "distance_from_mean": position_figures.distance_from_mean,
    "mahalanobis": position_figures.mahalanobis,
}


def write_findings(findings: list[Finding], headline: str, model: str, folder: Path) -> None:
    pictures = {}
    for finding in findings:
        stem = folder / finding.name
        save_json(stem.with_suffix(".json"), vars(finding))
        if finding.numbers:
            png = save_figure(DRAW[finding.name], finding.numbers, stem)
            pictures[finding.name] = b64encode(png.read_bytes()).decode()
    template = templates().get_template(PAGE)
    page = template.render(
        findings=findings,
        headline=headline,
        model=model,
        version=FORMAT_VERSION,
        pictures=pictures,
    )
    save_text(folder / PAGE, page)
