"""The found groups as a section of a page, for report.html and diagnose.html."""

from collections.abc import Sequence

from markupsafe import Markup

from lightning_clip.embedding.encoded import Encoded
from lightning_clip.finding.found import Found
from lightning_clip.finding.naming import UNNAMED
from lightning_clip.metrics.schema import Json
from lightning_clip.report import gallery, wording
from lightning_clip.report.templating import template

PICTURED = 12
LISTED = 200
EXAMPLES = 5


def section(
    metrics: Json, methods: Sequence[str], data: Encoded, found: Found | None = None
) -> Markup:
    """Each group's name, size and accuracies. It needs `templating.stylesheet` in its page.

    The first of `methods` orders the groups. Without `found`, there are no images or file names.
    """
    if metrics.get("found_groups") is None:
        return Markup()
    names = wording.found_to_show(metrics, methods, LISTED)
    first = wording.found_in_view(metrics, methods)
    rest = [name for name in names if name not in first]
    pictures = _pictures(data, found, [*first, *rest][:PICTURED]) if found else {}
    text = template("report/found.html").render(
        metrics=metrics,
        order=methods,
        first=first,
        rest=rest,
        pictures=pictures,
        is_named=is_named,
    )
    return Markup(text)


def is_named(group: Json) -> bool:
    """Whether any word fits a found group. Those without one are numbered."""
    return not group["looks"].startswith(UNNAMED[0])


def _pictures(data: Encoded, found: Found, names: list[str]) -> dict[str, list[tuple[str, str]]]:
    """The key and the thumbnail of each group's typical images."""
    rows = {name: found.examples[found.names.index(name)][:EXAMPLES] for name in names}
    wanted = [[(row, gallery.SIDE) for row in typical] for typical in rows.values()]
    uris = gallery.thumbnails(data.picture, wanted)
    return {
        name: [
            (data.shown_key(row), uris[row, side]) for row, side in images if (row, side) in uris
        ]
        for name, images in zip(rows, wanted, strict=True)
    }
