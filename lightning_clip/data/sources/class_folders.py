"""Images in <split>/<class>/ or <class>/ folders, whose names are their labels."""

import pandas as pd

from lightning_clip.data.listing import Listing, paths_under, with_roles
from lightning_clip.data.locations import SPLIT_NAMES, shards_in
from lightning_clip.data.sources.root import UNSUPPORTED, Root, tables_beside, warn_unread


def read_class_folders(root: Root) -> Listing | None:
    if root.main_table or root.is_published:
        return None
    folder, keys = root.folder, pd.Series(root.contents.all_images(), dtype="str")
    if (named := named_by_folders(keys)) is None:
        return None
    table = with_roles(named, root.data, folder)
    if len(set(table["label"]) - {""}) < 2 and shards_in(folder):
        return None
    left_out = {
        UNSUPPORTED: root.contents.unsupported,
        "not in a split's or class's folder": keys.drop(named.index).tolist(),
    }
    warn_unread(folder, root.contents.tables + tables_beside(folder), [])
    keys = keys[named.index]
    return Listing(
        table.assign(key=keys, _path=paths_under(folder, keys)), folder, left_out=left_out
    )


def named_by_folders(keys: pd.Series) -> pd.DataFrame | None:
    """`label`, and perhaps `split`, of the keys that lie in such folders, if there are any."""
    first, second = _folder_name(keys, depth=0), _folder_name(keys, depth=1)
    in_split = first.str.lower().isin(SPLIT_NAMES)
    # Beside bus/ and car/, a train/ without class folders is a class.
    is_vehicle = first[in_split].str.lower().eq("train").all() and second[in_split].eq("").all()
    is_several = first[first != ""].nunique() > 1
    if in_split.any() and not (is_vehicle and is_several):
        return pd.DataFrame({"label": second, "split": first})[in_split]
    return pd.DataFrame({"label": first})[first != ""] if is_several else None


def _folder_name(keys: pd.Series, depth: int) -> pd.Series:
    return keys.str.extract(rf"^(?:[^/]+/){{{depth}}}([^/]+)/")[0].fillna("")
