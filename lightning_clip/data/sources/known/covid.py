"""The COVID-19 Image Data Collection (Cohen et al. 2020), split as in TIE's notebook."""

from pathlib import Path

import numpy as np

from lightning_clip.data.listing import Listing, paths_under, unreserved, with_keys
from lightning_clip.data.sources.known.base import KnownDataset, columns_of
from lightning_clip.data.tables import read_table

FRONTAL_VIEWS = ("AP", "AP Erect", "PA", "AP Supine")
VAL_STARTS = np.array([76, 107, 92, 183])  # a position within each group, in file order
TEST_STARTS = np.array([95, 134, 116, 229])


def read(marker: Path, path: Path) -> Listing:
    rows = read_table(path, "filename")
    every_file, view, sex = columns_of(rows, path, "filename", "view", "sex")
    is_used = view.isin(FRONTAL_VIEWS) & sex.isin(["F", "M"])
    rows = rows[is_used]
    files, finding, sex, patient = columns_of(rows, path, "filename", "finding", "sex", "patientid")
    # Releases write "COVID-19", "COVID-19, ARDS" and "Pneumonia/Viral/COVID-19".
    label = finding.str.contains("COVID-19").astype("int64")
    attribute = (sex == "M").astype("int64")
    group = 2 * label + attribute
    position = group.groupby(group).cumcount()
    stage = (position >= VAL_STARTS[group]).astype("int64") + (position >= TEST_STARTS[group])
    table = with_keys(
        rows.drop(columns=files.name).rename(columns=unreserved), "images/" + files, path
    )
    table = table.assign(
        label=label,
        attribute=attribute,
        split=stage.map(dict(enumerate(["train", "val", "test"]))),
        _path=paths_under(marker.parent, table["key"]),
    )
    # The cuts ignore patients. Dropping their earlier images closes the leak and keeps test whole.
    leaks = stage < stage.groupby(patient).transform("max")
    left_out = {
        "not a frontal view, or of unknown sex": ("images/" + every_file[~is_used]).tolist(),
        "of a patient who is in a later split": table["key"][leaks].tolist(),
    }
    names = ["other", "COVID-19"], ["female", "male"]
    return Listing(table[~leaks], path, *names, left_out=left_out)


COVID = KnownDataset(
    title="COVID-19 Image Data Collection",
    layout="the COVID-19 collection's metadata.csv, with the columns patientid, sex, finding, "
    "view and filename",
    how_to_get="Clone https://github.com/ieee8023/covid-chestxray-dataset and pass it with "
    "--data.root FOLDER.",
    markers=("metadata.csv",),
    marker_columns=("patientid", "finding", "view", "filename"),
    read=read,
    columns={"label": "finding", "attribute": "sex"},
)
