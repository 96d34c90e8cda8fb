import errno
import tarfile
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lightning_clip.data.sources.known import DATASETS
from lightning_clip.utils.errors import UserError

METADATA = """img_id,img_filename,y,split,place,place_filename
1,001.Gull/a.jpg,1,0,1,/o/ocean/1.jpg
2,002.Wren/b.jpg,0,2,0,/f/forest/broadleaf/2.jpg
"""
MEMBERS = {"top/metadata.csv": METADATA, "top/001.Gull/a.jpg": "a", "top/002.Wren/b.jpg": "b"}


@pytest.fixture
def download(server, tar_bytes, load, monkeypatch):
    """Load Waterbirds, as if its official archive were `members` on the loopback server."""
    counts = {"train": [0, 0, 0, 1], "test": [1, 0, 0, 0]}
    small = replace(DATASETS["waterbirds"], url=f"{server.url}/birds.tar.gz", counts=counts)
    monkeypatch.setitem(DATASETS, "waterbirds", small)

    def download(members=MEMBERS, **data):
        server.files["birds.tar.gz"] = tar_bytes(members, "w:gz")
        return load(shipped="waterbirds", **data)

    return download


def test_the_archive_is_downloaded_once_despite_a_drop(download, server, tmp_path):
    server.drops = 1
    assert download().table["key"].tolist() == ["001.Gull/a.jpg", "002.Wren/b.jpg"]
    server.is_down = True
    assert len(download().table) == 2
    assert len(server.sent) == 2
    assert not list(tmp_path.rglob("*.tar.gz"))


def test_a_mirror_takes_the_place_of_the_official_url(download, server, tar_bytes):
    server.files["mirror.tgz"] = tar_bytes(MEMBERS, "w:gz")
    download(url=f"{server.url}/mirror.tgz")
    assert server.sent == ["mirror.tgz"]


def test_offline_it_says_how_to_pass_a_folder(download, server):
    server.is_down = True
    with pytest.raises(UserError, match=r"Cannot fetch .* download` .*--data\.root FOLDER"):
        download()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (MEMBERS | {"../escaped": "x"}, "outside the destination"),
        (MEMBERS | {"top/../../escaped": "x"}, "outside the destination"),
        (MEMBERS | {"top/metadata.csv": METADATA.replace("0,2,0", "0,2,1")}, "test has 0/1/0/0"),
        ({"top/metadata.csv": METADATA}, "lacks the images of row 2"),
        ({"top/readme": "x"}, "does not hold"),
    ],
)
def test_a_bad_archive_leaves_nothing_behind(members, message, download, tmp_path):
    with pytest.raises(UserError, match=message):
        download(members)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(download().table) == 2


def test_a_login_page_is_not_an_archive(download, server):
    server.files["page"] = b"<html>Please sign in</html>"
    with pytest.raises(UserError, match="cannot be unpacked"):
        download(url=f"{server.url}/page")


def fail_with(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("name", "stand_in"),
    [
        ("shutil.disk_usage", lambda _: SimpleNamespace(free=100)),
        ("tarfile.TarFile.makefile", fail_with(OSError(errno.ENOSPC, "No space left on device"))),
        ("tarfile.TarFile.makefile", fail_with(OSError(errno.EDQUOT, "Disk quota exceeded"))),
        ("tarfile.TarFile.makefile", fail_with(KeyboardInterrupt)),
    ],
)
def test_a_finished_download_outlives_a_failed_unpacking(
    name, stand_in, download, server, tmp_path
):
    with pytest.MonkeyPatch.context() as patch, pytest.raises((UserError, KeyboardInterrupt)):
        patch.setattr(name, stand_in)
        download()
    server.is_down = True
    assert len(download().table) == 2
    assert not list(tmp_path.rglob("*.tar.gz"))


@pytest.mark.parametrize("position", [0, 150, -6])  # the header, the data, gzip's checksum
def test_a_kept_archive_that_is_corrupt_is_fetched_again(position, download, server, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="download is kept"):
        patch.setattr(tarfile.TarFile, "makefile", fail_with(OSError(errno.ENOSPC, "Full")))
        download()
    (archive,) = tmp_path.rglob("*.tar.gz")
    content = bytearray(archive.read_bytes())
    content[position] ^= 1
    archive.write_bytes(content)
    assert len(download().table) == 2
    assert len(server.sent) == 2


@pytest.mark.parametrize("first", [None, b"<html>We have moved</html>"])
def test_a_second_source_stands_in_for_the_first(first, download, server, tar_bytes, monkeypatch):
    both = replace(DATASETS["waterbirds"], second_urls={f"{server.url}/a": f"{server.url}/b"})
    monkeypatch.setitem(DATASETS, "waterbirds", both)
    server.files["a"] = first
    with pytest.raises(UserError, match=r"/a .*/b failed too\. Pass"):
        download(url=f"{server.url}/a")
    server.files["b"] = tar_bytes(MEMBERS, "w:gz")
    assert len(download(url=f"{server.url}/a").table) == 2


def test_waterbirds_has_a_second_source():
    name = "waterbird_complete95_forest2water2.tar.gz"
    second = DATASETS["waterbirds"].second_urls[DATASETS["waterbirds"].url]
    assert second == f"https://downloads.cs.stanford.edu/nlp/data/dro/{name}"


@pytest.mark.parametrize(
    ("name", "copies"),
    [("celeba", "Kaggle's.*torchvision.*authors'.*WILDS"), ("fmow", "any copy of WILDS'")],
)
def test_a_host_that_is_down_leads_to_the_other_copies(name, copies, server, load):
    server.is_down = True
    with pytest.raises(UserError, match=f"host may be down.*{copies}"):
        load(shipped=name, url=f"{server.url}/archive")


@pytest.mark.parametrize("name", ["cats", "covid", "fmow"])
def test_the_others_say_how_to_get_them(name, load):
    assert DATASETS[name].url is None
    with pytest.raises(UserError, match=r"not downloaded for you.*--data\.root"):
        load(shipped=name)
