"""Images in <split>/<class>/ or <class>/ folders, whose names are their labels."""

import pandas as pd

from lightning_clip.data.listing import Listing, paths_under, with_roles
from lightning_clip.data.locations import SPLIT_NAMES, shards_in, split_in_name
from lightning_clip.data.sources.root import UNSUPPORTED, Root, tables_beside, warn_unread


def read_class_folders(root: Root) -> Listing | None:
    if root.main_table or root.is_published:
        return None
    folder, keys = root.folder, pd.Series(root.contents.all_images(), dtype="str")
    if (named := named_by_folders(_with_plain_splits(keys, root.config.task.classes))) is None:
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


def _with_plain_splits(keys: pd.Series, classes: list[str]) -> pd.Series:
    """Kaggle's seg_train/seg_train/cat/1.jpg as train/cat/1.jpg, if the splits share classes."""
    first = _folder_name(keys, depth=0)
    names = set(first.unique()) - {""}
    chosen = {name for name in names if name.lower() in SPLIT_NAMES} or names - set(classes)
    splits = {name: SPLIT_NAMES[word] for name in chosen if (word := split_in_name(name))}
    if len(splits) < max(2, len(names) / 2) or len(set(splits.values())) < len(splits):
        return keys
    is_doubled = (first == _folder_name(keys, depth=1)).groupby(first).transform("all")
    if splits.keys() <= SPLIT_NAMES.keys() and not is_doubled.any():
        return keys
    rest = keys.str.replace("^[^/]+/", "", regex=True)
    rest = rest.mask(is_doubled, rest.str.replace("^[^/]+/", "", regex=True))
    inner = _folder_name(rest, depth=0)
    shared = set.intersection(*(set(inner[first == name].unique()) for name in splits)) - {""}
    return (first.map(splits) + "/" + rest).fillna(keys) if len(shared) > 1 else keys


def _folder_name(keys: pd.Series, depth: int) -> pd.Series:
    return keys.str.extract(rf"^(?:[^/]+/){{{depth}}}([^/]+)/")[0].fillna("")
