"""Reads the images of a `GenerateRequest`."""

import struct
from itertools import accumulate, pairwise
from typing import Final

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from headrace.core.errors import InvalidRequestError
from headrace.core.multimodal import Patches
from headrace.service.protocol.limits import MAX_CALL_IMAGES, check_limit

_GRID_FORMATS: Final = {"int64": struct.Struct("<3q"), "uint32": struct.Struct("<3I")}


def images_of(inputs: pb.MultimodalInputs) -> tuple[object, ...]:
    """Returns the request's images, as preprocessed patches, as encoded files or as URLs.

    `pixel_values` takes precedence, because a gateway that has preprocessed the images may send the original files too.
    """
    if inputs.video_urls or inputs.audio_urls or inputs.video_data or inputs.audio_data:
        raise _invalid("has video or audio, which this server does not support")
    if inputs.HasField("pixel_values"):
        return _patches(inputs)
    if inputs.image_data and inputs.image_urls:
        raise _invalid("may have `image_urls` or the files themselves, but not both")
    files = inputs.image_data or inputs.image_urls
    check_limit("mm_inputs", len(files), MAX_CALL_IMAGES, "images")
    return tuple(files)


def _patches(inputs: pb.MultimodalInputs) -> tuple[Patches, ...]:
    """Splits `pixel_values` into one `Patches` for each image.

    The tensor holds the patches of all images, one image after another. `image_grid_thw` gives each image's (frames,
    rows, columns), counted in patches.
    """
    grid_tensor = inputs.model_specific_tensors.get("image_grid_thw", pb.TensorData())
    grid_format, values = _GRID_FORMATS.get(grid_tensor.dtype), inputs.pixel_values.data
    if (
        inputs.pixel_values.dtype != "float32"
        or grid_format is None
        or not grid_tensor.data
        or len(grid_tensor.data) % grid_format.size
    ):
        raise _invalid("needs `pixel_values` in float32, with an `image_grid_thw` in int64 or uint32")
    check_limit("mm_inputs", len(grid_tensor.data) // grid_format.size, MAX_CALL_IMAGES, "images")
    grids = list(grid_format.iter_unpack(grid_tensor.data))
    if any(frames != 1 or min(rows, columns) < 1 for frames, rows, columns in grids):
        raise _invalid("has an `image_grid_thw` that is not of still images")
    ends = [0, *accumulate(rows * columns for _, rows, columns in grids)]
    patch_bytes, extra_bytes = divmod(len(values), ends[-1])
    if extra_bytes:
        raise _invalid("has `pixel_values` that do not match its `image_grid_thw`")
    return tuple(
        Patches(values[start * patch_bytes : end * patch_bytes], rows, columns)
        for (start, end), (_, rows, columns) in zip(pairwise(ends), grids, strict=True)
    )


def _invalid(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"`mm_inputs` {problem}.", "mm_inputs")
