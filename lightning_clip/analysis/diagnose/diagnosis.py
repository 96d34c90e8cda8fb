"""All findings of `diagnose`, the most useful first."""

from lightning_clip.analysis.diagnose import positions
from lightning_clip.analysis.diagnose.finding import Finding
from lightning_clip.analysis.diagnose.rivalry import rivalry
from lightning_clip.analysis.diagnose.subject import MIN_IMAGES, Subject
from lightning_clip.analysis.diagnose.words import error_words


def diagnose(subject: Subject, words: list[str], templates: list[str]) -> list[Finding]:
    return [
        error_words(subject.data, words, templates),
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
