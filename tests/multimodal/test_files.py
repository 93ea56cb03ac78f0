import base64
import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from transformers.image_transforms import convert_to_rgb
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from headrace.core.multimodal import DynamicResolutionLayout, ImageError, ImageInfo, TileLayout
from headrace.multimodal.files import ImageFile, from_base64
from headrace.multimodal.reader import ImageReader
from tests.support.vision import noise, saved

PHOTO = noise(37, 22)
RAW = {"do_rescale": False, "do_normalize": False}


def reader(layout, resample=3, patch=4, max_bytes=1 << 20):
    info = ImageInfo(
        placeholder=0, layout=layout, patch_size=patch, merge_size=2, resample=resample, scale=(1,) * 3, offset=(0,) * 3
    )
    return ImageReader(info, max_bytes, max_pixels=1 << 20)


def pixels(image_reader, image, salt=""):
    mm_items = image_reader.mm_items(image_reader.open(image), salt)
    return np.array([np.frombuffer(each.pixels, np.uint8).reshape(each.height, each.width, 3) for each in mm_items])


def rotated(orientation, format="JPEG"):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return saved(PHOTO, format, exif=exif)


def with_exif_last(png):
    start, end = png.index(b"eXIf") - 4, png.index(b"IDAT") - 4
    return png[:start] + png[end:-12] + png[start:end] + png[-12:]


def with_alpha(mode):
    image = PHOTO.convert(mode)
    image.putalpha(noise(*PHOTO.size, seed=1).convert("L"))
    return image


FILES = {
    **{f"JPEG rotated {orientation}": rotated(orientation) for orientation in range(10)},
    "WebP rotated": rotated(6, "WEBP"),
    "PNG rotated": rotated(8, "PNG"),
    "PNG rotated, by a chunk behind its pixels": with_exif_last(rotated(6, "PNG")),
    "PNG followed by an incomplete EXIF chunk": saved(PHOTO) + with_exif_last(rotated(6, "PNG"))[-50:-13],
    "JPEG progressive": saved(PHOTO, "JPEG", progressive=True),
    "JPEG CMYK": saved(PHOTO.convert("CMYK"), "JPEG"),
    "JPEG grey": saved(PHOTO.convert("L"), "JPEG"),
    "JPEG with a second view": saved(PHOTO, "MPO", save_all=True, append_images=[noise(9, 9)]),
    "PNG alpha": saved(with_alpha("RGB")),
    "PNG alpha, large": saved(with_alpha("RGB").resize((700, 500), 0)),
    "PNG grey alpha": saved(with_alpha("L")),
    "PNG palette": saved(PHOTO.quantize(7)),
    "PNG palette alpha": saved(PHOTO.quantize(7), transparency=3),
    "PNG one bit": saved(PHOTO.convert("1")),
    "WebP alpha": saved(with_alpha("RGB"), "WEBP"),
    "GIF animated": saved(PHOTO.quantize(7), "GIF", save_all=True, append_images=[noise(37, 22, 2)], transparency=1),
    "BMP": saved(PHOTO, "BMP"),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_reads_as_in_transformers(kind):
    expected = convert_to_rgb(ImageOps.exif_transpose(Image.open(io.BytesIO(FILES[kind]))), return_numpy=True)
    for source in FILES[kind], Image.open(io.BytesIO(FILES[kind])):
        file = ImageFile(source, 1 << 20)
        assert file.size == expected.shape[1::-1]
        assert np.array_equal(file.decode(), expected)


def test_sixteen_bits_of_grey_are_scaled_and_not_clipped():
    grey = PHOTO.convert("L")
    deep = saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    assert np.array_equal(ImageFile(deep, 1 << 20).decode(), grey.convert("RGB"))


def test_a_callers_image_of_wide_integers_keeps_its_levels():
    grey = PHOTO.convert("L")
    assert np.array_equal(ImageFile(grey.convert("I"), 1 << 20).decode(), grey.convert("RGB"))


def test_broken_metadata_does_not_spoil_a_photo():
    assert ImageFile(saved(PHOTO, "JPEG", exif=b"Exif\0\0nonsense"), 1 << 20).decode().size == PHOTO.size


SIZES = [
    (1, 1),
    (32, 32),
    (33, 32),
    (150, 1),
    (3, 140),
    *(random.Random(at).choices(range(5, 150), k=2) for at in range(25)),
]


@pytest.mark.parametrize(("longest_edge", "split"), [(96, True), (75, True), (32, True), (None, True), (75, False)])
def test_tiles_are_those_of_transformers(longest_edge, split):
    ours = reader(TileLayout(32, longest_edge, split), resample=1)
    size = {"size": {"longest_edge": longest_edge}} if longest_edge else {"do_resize": False}
    theirs = Idefics3ImageProcessorPil(max_image_size={"longest_edge": 32}, do_image_splitting=split, **size, **RAW)
    for image in (noise(*size) for size in SIZES):
        expected, plan = theirs([[image]], return_row_col_info=True), ours.open(image).plan
        assert ([[plan.rows]], [[plan.columns]]) == (expected["rows"], expected["cols"])
        assert np.array_equal(pixels(ours, image).transpose(0, 3, 1, 2), expected["pixel_values"][0]), image.size


def test_whole_images_are_those_of_transformers():
    ours = reader(DynamicResolutionLayout(900, 5000, 2))
    theirs = Qwen2VLImageProcessorPil(patch_size=4, min_pixels=900, max_pixels=5000, **RAW)
    for image in (noise(*size) for size in SIZES):
        patches, *grid = theirs.patchify(pixels(ours, image)[0].transpose(2, 0, 1), 4, 2, 2)
        expected = theirs([image])
        assert [1, *grid] == expected["image_grid_thw"][0].tolist()
        assert np.array_equal(patches, expected["pixel_values"]), image.size


def test_an_items_hash_covers_its_pixels_its_shape_and_its_salt():
    image_reader = reader(DynamicResolutionLayout(1, 5000, 2))

    def token(source, salt=""):
        return image_reader.mm_items(image_reader.open(source), salt)[0].token

    image = noise(16, 8)
    other = image.copy()
    other.putpixel((15, 7), tuple(level ^ 1 for level in image.getpixel((15, 7))))
    assert token(image) == token(saved(image)) == token(saved(image, "BMP"))
    reshaped = Image.frombytes("RGB", (8, 16), image.tobytes())
    assert len({token(image), token(other), token(reshaped), token(saved(image), "salt")}) == 4


def test_base64_may_be_wrapped_unpadded_or_url_safe():
    data = bytes(range(256)) * 2000
    spellings = [
        base64.encodebytes(data),
        base64.urlsafe_b64encode(data).rstrip(b"="),
        b"DATA:;base64," + base64.b64encode(data),
    ]
    assert [from_base64(text.decode(), len(data)) for text in spellings] == [data] * 3


def png_claiming(width, height):
    """Returns a PNG whose header alone has this size, so an error about the size shows that nothing was decoded."""
    file, header = saved(PHOTO), b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


REFUSED = {
    "limit is 1048576": png_claiming(2000, 2000),
    "too many pixels": png_claiming(60000, 60000),
    "a side must have": png_claiming(70000, 1),
    "aspect ratio": saved(noise(402, 2)),
    "20000 bytes": bytes(20001),
    "--max-image-bytes": "A" * 30000,
    "scans": saved(PHOTO, "JPEG") + b"\xff\xda" * 1001,
    "is not a JPEG": b"<svg/>",
    "GIF or BMP": saved(PHOTO, "PPM"),
    "is a TIFF, which must be the only file": saved(PHOTO, "TIFF"),
    "is damaged": saved(PHOTO)[:-200],
    "is not base64": "é",
    "not int": 7,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_image_is_refused_by_its_cause(cause):
    with pytest.raises(ImageError, match=cause):
        pixels(reader(DynamicResolutionLayout(1, 5000, 2), max_bytes=20000), REFUSED[cause])


@pytest.mark.filterwarnings("ignore")
def test_any_damage_gives_an_image_or_a_refusal():
    rng, image_reader, outcomes = random.Random(0), reader(DynamicResolutionLayout(1, 500, 2)), set()
    for file in list(FILES.values()) * 10:
        damaged = bytearray(file)
        for _ in range(rng.randint(1, 4)):
            damaged[rng.randrange(min(len(file), 200))] = rng.randrange(256)
        try:
            outcomes.add(pixels(image_reader, bytes(damaged)).dtype.name)
        except ImageError:
            outcomes.add("refused")
    assert outcomes == {"uint8", "refused"}
