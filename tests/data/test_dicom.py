import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

from lightning_clip.data.decoding import UnreadableImageError, as_png, decode
from lightning_clip.data.sources.unlabelled import list_unlabelled
from lightning_clip.utils.errors import UserError

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"  # real files, which come with it
LEVELS = np.random.default_rng(0).integers(0, 4096, (20, 30), np.uint16)


def grey(data):
    pixels = decode(data, np.asarray)
    assert (pixels == pixels[..., :1]).all()
    return pixels[..., 0].astype(int)


def sample(name):
    return decode((SAMPLES / f"{name}.dcm").read_bytes(), np.asarray).astype(int)


def window(values, centre, width):
    """PS3.3 C.11.2.1.2.1"""
    return 255 * ((values - (centre - 0.5)) / (width - 1) + 0.5).clip(0, 1)


def item(**elements):
    dataset = pydicom.Dataset()
    dataset.update(elements)
    return dataset


def table(first, entries, bits=16):
    made = pydicom.Dataset()
    made.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    made.add_new("LUTData", "OW", entries.astype("<u2").tobytes())
    return [made]


@pytest.mark.parametrize("seed", range(24))
def test_scale_window_and_negative_follow_the_standard(scan, seed):
    random = np.random.default_rng(seed)
    stored = LEVELS.astype(np.int16) - 2048 if seed % 2 else LEVELS
    slope, intercept = random.choice([1, 0.5, 2, -1]), random.choice([0, -1024])
    values = stored * float(slope) + intercept
    centre, width = round(np.median(values)), int(random.integers(2, 5000))
    data = scan(
        stored,
        RescaleSlope=float(slope),
        RescaleIntercept=int(intercept),
        WindowCenter=[centre, 0],
        WindowWidth=[width, 9],
        PhotometricInterpretation="MONOCHROME2" if seed % 3 else "MONOCHROME1",
        PresentationLUTShape="IDENTITY" if seed % 6 else "INVERSE",
    )
    wanted = window(values, centre, width)
    assert np.abs(grey(data) - (wanted if seed % 3 else 255 - wanted)).max() <= 0.501


def test_a_sigmoid_window(scan):
    data = scan(LEVELS, WindowCenter=2000, WindowWidth=900, VOILUTFunction="SIGMOID")
    assert np.abs(grey(data) - 255 / (1 + np.exp(-4 * (LEVELS - 2000.0) / 900))).max() <= 0.501


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_a_table_holds_over_a_window(scan, bits):
    curve = np.linspace(0, 1, 3000) ** 0.5
    tables = table(500, np.rint(curve * (2**bits - 1)), bits)
    data = scan(LEVELS, VOILUTSequence=tables, WindowCenter=9, WindowWidth=9)
    assert np.abs(grey(data) - 255 * curve[(LEVELS.astype(int) - 500).clip(0, 2999)]).max() <= 1


def test_a_modality_table_comes_before_the_window(scan):
    tables = table(0, np.arange(4096)[::-1] * 3)
    data = scan(LEVELS, ModalityLUTSequence=tables, WindowCenter=6000, WindowWidth=8000)
    assert np.abs(grey(data) - window((4095.0 - LEVELS) * 3, 6000, 8000)).max() <= 0.501


@pytest.mark.parametrize(
    "elements",
    [
        {},
        {"WindowCenter": 100, "WindowWidth": 0},
        {"WindowCenter": None, "WindowWidth": 50, "RescaleSlope": None, "RescaleIntercept": 0},
        {"WindowCenter": 90000, "WindowWidth": 10},
        {"RescaleSlope": 1, "RescaleIntercept": 0},
    ],
)
def test_without_a_useful_window_it_is_scaled_as_any_deep_image(scan, elements):
    assert (grey(scan(LEVELS, **elements)) == LEVELS >> 4).all()


@pytest.mark.parametrize("elements", [{}, {"RescaleSlope": 1, "RescaleIntercept": 0}])
def test_8_bits_stay_as_they_are(scan, elements):
    dark = (LEVELS >> 6).astype(np.uint8)
    assert (grey(scan(dark, 8, **elements)) == dark).all()


def test_several_frames_give_the_first_in_its_own_window(scan):
    windows = [item(WindowCenter=centre, WindowWidth=800) for centre in (900, 3000)]
    scale = item(RescaleSlope=1, RescaleIntercept=-1000)
    data = scan(
        np.stack([LEVELS, LEVELS[::-1]]),
        SharedFunctionalGroupsSequence=[item(PixelValueTransformationSequence=[scale])],
        PerFrameFunctionalGroupsSequence=[item(FrameVOILUTSequence=[one]) for one in windows],
    )
    assert np.abs(grey(data) - window(LEVELS - 1000.0, 900, 800)).max() <= 0.501


@pytest.mark.parametrize("kind", ["", "_RLE", "_bigendian", "_implicit", "_jp2klossless"])
def test_a_real_scan_in_each_encoding(kind):
    stored = np.frombuffer(pydicom.dcmread(SAMPLES / "MR_small.dcm").PixelData, "<i2")
    wanted = window(stored.reshape(64, 64, 1), 600, 1600)
    assert np.abs(sample(f"MR_small{kind}") - wanted).max() <= 0.501


@pytest.mark.parametrize(
    "name",
    [
        "rgb_rle",
        "rgb_rle_16bit_2frame",
        "rgb_rle_32bit",
        "rgb_jpeg_dcmtk",
        "ybr_full_422_uncompressed",
    ],
)
def test_real_colour_bars(name):
    bars = sample(f"SC_{name}")[[5, 25, 45, 95], 50]
    assert np.abs(bars - [[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 255]]).max() <= 6


def test_a_real_palette():
    dataset = pydicom.dcmread(SAMPLES / "examples_palette.dcm")
    wanted = pydicom.pixels.apply_color_lut(dataset.pixel_array, dataset) >> 8
    assert (sample("examples_palette") == wanted).all()


@pytest.mark.parametrize("implicit", [False, True])
def test_an_old_file_without_a_preamble(scan, implicit):
    bare = pydicom.Dataset(pydicom.dcmread(io.BytesIO(scan(LEVELS))))
    pydicom.dcmwrite(file := io.BytesIO(), bare, implicit_vr=implicit, little_endian=True)
    assert b"DICM" not in file.getvalue()
    assert (grey(file.getvalue()) == LEVELS >> 4).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("syntax", [None, pydicom.uid.RLELossless])
def test_no_damage_makes_an_error_quote_the_header(scan, syntax):
    whole = scan(LEVELS, syntax=syntax, PatientName="Quill^Zed", PatientID="Quill7")
    random, start = np.random.default_rng(0), whole.index(b"\xe0\x7f\x10\0")
    for length in [*range(132, start, 5), len(whole) - 100]:
        with pytest.raises(UnreadableImageError, match=r"\Aits DICOM .*damaged"):
            decode(whole[:length], np.asarray)
    for place in range(132, start):
        try:
            decode(whole[:place] + random.bytes(1) + whole[place + 1 :], np.asarray)
        except UnreadableImageError as error:
            assert "Quill" not in str(error) and "\n" not in str(error)


def test_a_png_has_the_picture_and_nothing_else(scan):
    data = scan(LEVELS, PatientName="Quill^Zed", PhotometricInterpretation="MONOCHROME1")
    assert (grey(as_png(data)) == grey(data)).all() and not Image.open(
        io.BytesIO(as_png(data))
    ).info


def test_a_missing_decoder_or_library_is_named_before_any_work(root, monkeypatch):
    decoder = pydicom.pixels.get_decoder(pydicom.uid.JPEGLSLossless)
    monkeypatch.setattr(decoder, "_available", {})
    (root / "IM1").write_bytes(data := (SAMPLES / "MR_small_jpeg_ls_lossless.dcm").read_bytes())
    with pytest.raises(UserError, match=r"'IM1'.*JPEG-LS.*pip install pyjpegls$"):
        list_unlabelled([str(root)], root.parent)
    with pytest.raises(UnreadableImageError, match="pip install pyjpegls"):
        decode(data, np.asarray)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UserError, match=r"'IM1'.*pip install pydicom$"):
        list_unlabelled([str(root)], root.parent)


def test_a_disc_is_listed_by_its_folder_or_its_index(root, notes):
    for name in ("DICOMDIR", "77654033/CR1/6154", "77654033/CT2/17106"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes((SAMPLES / "dicomdirtests" / name).read_bytes())
    (root / "report.dcm").write_bytes((SAMPLES / "reportsi.dcm").read_bytes())
    for location in (root, root / "DICOMDIR"):
        found = list_unlabelled([str(location)], root.parent)
        assert found["key"].tolist() == ["77654033/CR1/6154", "77654033/CT2/17106"]
    assert "1 left out (DICOM without an image): 'report.dcm'" in notes.text
    assert "the paths of 2 DICOM files hold a patient's" in notes.text


@pytest.fixture
def clinic(root, scan):
    """Write a scan under each name, of the patient with that id."""

    def clinic(patients):
        for seed, (name, patient) in enumerate(patients.items()):
            levels = np.random.default_rng(seed).integers(0, 4096, (16, 16), np.uint16)
            made = {"ViewPosition": ["AP", "PA"][seed % 2], "Manufacturer": "Acme"}
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(scan(levels, PatientID=patient, **made))
        return root

    return clinic


@pytest.mark.parametrize("suffix", [".dcm", "", ".1.840", ".jpg"])
def test_a_patients_scans_stay_in_one_split(clinic, load, suffix):
    patients = {f"{'ab'[n // 2 % 2]}/{n}{suffix}": f"P{n % 10}" for n in range(40)}
    found = load(clinic(patients)).table
    by_patient = found.groupby(found["key"].map(patients))
    assert (by_patient[["split", "unit"]].nunique() == 1).all(axis=None)
    assert (found["unit"].nunique(), found["split"].nunique()) == (10, 3)


@pytest.mark.parametrize("ids", [["X17"] * 4, ["", "anonymous", "000", "X17"]])
def test_placeholders_join_no_scans(clinic, load, ids):
    found = load(clinic({f"{'ab'[n % 2]}/{n}.dcm": ids[n % 4] for n in range(12)})).table
    assert found["unit"].nunique() == 12


def test_the_users_columns_hold_over_the_headers(clinic, load):
    root = clinic({f"{n}.dcm": f"P{n // 2}" for n in range(12)})
    rows = pd.DataFrame({"file": [f"{n}.dcm" for n in range(12)], "label": [*"abb"] * 4})
    rows.to_csv(root / "metadata.csv")
    found = load(root, attribute_column=["view", "device"])
    assert found.task.attributes == ["AP, Acme", "PA, Acme"]
    assert found.table["attribute"].tolist() == [0, 1] * 6 and found.table["unit"].nunique() == 6
    with pytest.raises(UserError, match=r"no column 'ViewPosition'.*'view'"):
        load(root, attribute_column="ViewPosition")
    rows.assign(view=["up", "down"] * 6, ward=[*"xyz"] * 4).to_csv(root / "metadata.csv")
    found = load(root, attribute_column="view", unit="ward")
    assert (found.task.attributes, found.table["unit"].nunique()) == (["down", "up"], 3)


def test_a_view_needs_headers(root, touch, load):
    touch(root, "a/1.png", "b/1.png")
    with pytest.raises(UserError, match="no column 'view'"):
        load(root, attribute_column="view")


def test_a_patient_in_train_and_test_is_refused_without_the_id(clinic, load):
    root = clinic({"train/a/1.dcm": "Quill7", "test/a/2.dcm": "Quill7", "test/b/3.dcm": "Other"})
    with pytest.raises(UserError, match=r"a patient is in test.*'train/a/1.dcm'") as error:
        load(root)
    assert "Quill" not in str(error.value)
    assert load(root, unit="key").table["unit"].nunique() == 3


def test_patients_folders_are_not_taken_for_classes(clinic, load):
    root = clinic({f"p_quill-{n // 2}/IM{n}": f"QUILL{n // 2}" for n in range(6)})
    with pytest.raises(UserError, match="named after patients") as error:
        load(root)
    assert "quill" not in str(error.value).lower()
