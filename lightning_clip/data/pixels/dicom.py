"""A DICOM file's picture, as a viewer shows it.

pydicom's errors may quote a file's header, and so a patient. None of them is passed on.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile

from lightning_clip.data.pixels.depth import to_8_bits
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.importing import optional

SUFFIXES = (".dcm", ".dicom", ".dic", ".ima")
INDEX_FILE = "DICOMDIR"  # lists the files of a disc, and is no image
START = 132  # bytes that tell a DICOM file
BARE_START = re.compile(rb"[\x02\x08]\0[\0\x05\x08\x12\x16]\0(UL|CS|DA|UI|.\0\0\0)", re.DOTALL)
"""Old files lack the preamble, and begin with one of these elements."""
COLUMNS = {
    "view": ["ViewPosition"],
    "device": ["Manufacturer", "ManufacturerModelName"],
    "modality": ["Modality"],
    "body_part": ["BodyPartExamined"],
}
"""The columns that a header gives, and the elements of each. None is about the patient."""
COLUMN_NAMES = [*COLUMNS, *chain(*COLUMNS.values())]  # asked for an element, we list the columns
PATIENT_ELEMENTS = ("PatientID", "PatientName", "PatientBirthDate")
NO_IMAGE = "DICOM without an image"
FAR = 2**40  # beyond both ends of any window


class DicomError(UserError):
    """Its message is ours, and has nothing from the header."""


@dataclass(frozen=True, repr=False)
class Header:
    patient_id: str
    patient_name: str
    birth_date: str
    syntax: str  # how its pixels are stored, or `NO_IMAGE`
    columns: dict[str, str]


def is_dicom(data: bytes) -> bool:
    return data[START - 4 : START] == b"DICM" or bool(BARE_START.match(data))


def folder_of_index(location: str) -> str:
    """A DICOMDIR stands for the folder that it lies in. Any other location stays as it is."""
    path = Path(location)
    return str(path.parent) if path.name.upper() == INDEX_FILE and path.is_file() else location


def library() -> ModuleType:
    return optional("pydicom", "Reading DICOM files", "pydicom")


@contextmanager
def _discreetly(reason: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception:  # pydicom raises many types
        raise DicomError(reason) from None


def _read_dataset(file: IO[bytes], **options: Any) -> Any:
    """With the options of `dcmread`."""
    pydicom = library()
    with _discreetly("its DICOM header is damaged"):
        dataset = pydicom.dcmread(file, force=True, **options)
        if not dataset.file_meta.get("TransferSyntaxUID"):
            dataset.file_meta.TransferSyntaxUID = {
                (True, True): pydicom.uid.ImplicitVRLittleEndian,
                (False, True): pydicom.uid.ExplicitVRLittleEndian,
                (False, False): pydicom.uid.ExplicitVRBigEndian,
            }[dataset.original_encoding]
        return dataset


def read_header(file: IO[bytes]) -> Header:
    wanted = [*PATIENT_ELEMENTS, *chain(*COLUMNS.values()), "Rows", "SOPClassUID"]
    dataset = _read_dataset(file, stop_before_pixels=True, specific_tags=wanted)

    def text(name: str) -> str:
        """From the raw bytes: pydicom would check the value, and quote it in a warning."""
        raw = dataset.get_item(name).value if name in dataset else None
        with suppress(UnicodeDecodeError):
            return (raw or b"").decode().strip("\0 ")
        return (raw or b"").decode("latin-1").strip("\0 ")

    with _discreetly("its DICOM header is damaged"):
        columns = {name: " ".join(map(text, parts)).strip() for name, parts in COLUMNS.items()}
        syntax = NO_IMAGE if _is_other_kind(dataset) else dataset.file_meta.TransferSyntaxUID
        patient_id, patient_name, birth_date = map(text, PATIENT_ELEMENTS)
        return Header(patient_id, patient_name, birth_date, str(syntax), columns)


def _is_other_kind(dataset: Any) -> bool:
    """Whether it is a report, a plan or the like. An image that is cut short is not."""
    kind = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
    return "Rows" not in dataset and bool(kind and kind.keyword) and "Image" not in kind.keyword


def check_decoder(syntax: str) -> None:
    """Raises unless some installed library knows this way to store pixels."""
    pydicom = library()
    name = pydicom.uid.UID(syntax).name if pydicom.uid.UID(syntax).keyword else "a maker's own"
    with _discreetly(f"pydicom has no decoder for its format, {name}"):
        decoder = pydicom.pixels.get_decoder(syntax)
    if not decoder.is_available:
        raise DicomError(f"its pixels, in {name}, need {_further_decoder(decoder.UID)}")


def _further_decoder(syntax: Any) -> str:
    plug_in = "openjpeg" if "2000" in syntax.name else "libjpeg"
    install = "pyjpegls" if "JPEG-LS" in syntax.name else f"pylibjpeg pylibjpeg-{plug_in}"
    return f"a further decoder. Run: pip install {install}"


class DicomImage(ImageFile.ImageFile):
    """The first frame, in 8-bit grey or RGB."""

    format = "DICOM"

    def _open(self) -> None:
        self.dataset = dataset = _read_dataset(self.fp)  # type: ignore[arg-type]
        with _discreetly("its DICOM header is damaged or cut short"):
            if _is_other_kind(dataset):
                raise DicomError(NO_IMAGE)
            self._size = int(dataset.Columns), int(dataset.Rows)
            self._mode = "L" if "MONOCHROME" in dataset.PhotometricInterpretation else "RGB"
            for holder in (dataset, *dataset.get("OpticalPathSequence", [])[:1]):
                if profile := holder.get("ICCProfile"):
                    self.info["icc_profile"] = profile
        check_decoder(dataset.file_meta.TransferSyntaxUID)

    def load(self) -> Any:
        if self.dataset is not None:
            stored = _first_frame(self.dataset)
            with _discreetly("its DICOM header does not fit its pixels"):
                shown = (_grey if self.mode == "L" else _colour)(stored, self.dataset)
                self.im = Image.core.new(self.mode, self.size)
                self.frombytes(np.ascontiguousarray(shown).data)
            self.dataset = None
        return Image.Image.load(self)


def _first_frame(dataset: Any) -> np.ndarray:
    """[H, W], or [H, W, 3] as RGB."""
    pixels, syntax = library().pixels, dataset.file_meta.TransferSyntaxUID
    reason = "its DICOM pixels are damaged or cut short"
    if pixels.get_decoder(syntax).available_plugins == ("pillow",):  # which lacks 12-bit JPEG
        reason += f", or need {_further_decoder(syntax)}"
    with _discreetly(reason):
        return pixels.pixel_array(dataset, index=0)


def _colour(stored: np.ndarray, dataset: Any) -> np.ndarray:
    if dataset.PhotometricInterpretation != "PALETTE COLOR":
        return (stored >> max(dataset.BitsStored - 8, 0)).astype(np.uint8, copy=False)
    # The whole palette tells its depth, since 8-bit entries may lie in 16-bit words.
    palette = library().pixels.apply_color_lut(np.arange(2**dataset.BitsStored), dataset)[:, :3]
    return (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)[stored]


def _grey(stored: np.ndarray, dataset: Any) -> np.ndarray:
    """Stored values become physical ones, such as Hounsfield units, and those become greys."""
    pixels = library().pixels
    _adopt_first_frames_settings(dataset)
    # Whole numbers have few levels, so the maths is done on those, and each pixel looks up its own.
    is_few = stored.itemsize <= 2
    low, high = (int(stored.min()), int(stored.max())) if is_few else (0, 0)
    values = pixels.apply_modality_lut(np.arange(low, high + 1) if is_few else stored, dataset)

    def spread(table: np.ndarray) -> np.ndarray:
        if not is_few:
            return table
        whole = np.roll(np.resize(table, 2**16), low)  # so negative levels count from its end
        parts = np.array_split(stored, stored.size // 2**16 + 1)  # each fits the processor's cache
        return np.concatenate([whole.take(part) for part in parts])

    if (windowed := _windowed(values, dataset)) is not None:
        greys = spread(windowed)
    elif dataset.BitsStored == 8 and stored.dtype == np.uint8 and (np.diff(values) == 1).all():
        greys = stored
    else:  # as any other deep image
        is_whole = values.min() >= 0 and values.max() < 2**16 and not (values % 1).any()
        greys = to_8_bits(spread(values.astype(np.uint16 if is_whole else np.float32)))
    is_negative = dataset.PhotometricInterpretation == "MONOCHROME1"
    return ~greys if is_negative or dataset.get("PresentationLUTShape") == "INVERSE" else greys


def _adopt_first_frames_settings(dataset: Any) -> None:
    """Enhanced multi-frame files keep their scale and window where pydicom does not look."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in dataset.get(groups, [])[:1]:
            for part in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for settings in group.get(part, [])[:1]:
                    dataset.update(settings)
    for name in ("RescaleSlope", "RescaleIntercept", "VOILUTFunction"):
        if name in dataset and dataset.get(name) in (None, ""):
            delattr(dataset, name)


def _windowed(values: np.ndarray, dataset: Any) -> np.ndarray | None:
    """uint8, by the file's first table or window. None if it has none that shows anything."""
    with suppress(ValueError, TypeError, AttributeError, LookupError), np.errstate(over="ignore"):
        if tables := dataset.get("VOILUTSequence"):
            shown = _looked_up(values, tables[0], dataset.file_meta.TransferSyntaxUID)
        elif dataset.get("WindowWidth"):
            # pydicom's black and white depend on the header, so two further values show them.
            levels = library().pixels.apply_windowing(np.append(values, [-FAR, FAR]), dataset)
            shown = (levels[:-2] - levels[-2]) / (levels[-1] - levels[-2])
        else:
            return None
        if np.ptp(shown) > 0 or not np.ptp(values):
            return np.rint(shown * 255).astype(np.uint8).reshape(values.shape)
    return None


def _looked_up(values: np.ndarray, item: Any, syntax: Any) -> np.ndarray:
    """From 0 to 1. pydicom's `apply_voi` lets a position wrap around at the entries' own depth."""
    (count, first, _), table = item.LUTDescriptor, item.LUTData
    if isinstance(table, bytes):
        words = "<u2" if syntax.is_little_endian else ">u2"
        table = np.frombuffer(table, "u1" if len(table) == count else words)
    white = 2 ** max(int(np.max(table)).bit_length(), 1) - 1  # some claim bits that they never use
    return np.take(table, np.rint(values).astype(np.int64) - first, mode="clip") / white
