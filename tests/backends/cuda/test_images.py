"""The image families through the step loop, against the reference."""

from functools import partial

import pytest

from headrace.backends.cuda import CudaBackend
from headrace.backends.reference import ReferenceBackend
from headrace.core.multimodal import FIRST_PSEUDO_TOKEN, MultiModalItem
from headrace.core.sampling import Sampler, StopRule
from headrace.models.vision import chunking
from tests.backends.cuda.rig import device
from tests.backends.cuda.test_engine import LOGPROBS, Engine, assert_same
from tests.support import ocr, vision
from tests.support.image_families import write_family


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "size", "length"),
    [
        (vision.write_tiny_smolvlm, (48, 48), 4),
        (vision.write_tiny_qwen, (30, 12), 10),
        (partial(write_family, family="qwen3_vl"), (30, 12), 10),
        (ocr.write_tiny_ocr, (18, 18), 7),
    ],
)
def test_an_image_model_matches_the_reference(tmp_path, monkeypatch, write, size, length):
    """The vision encoder runs in slices, a prefill chunk ends inside the image, and decoding replays graphs."""
    monkeypatch.setitem(vision.TEXT_CONFIG, "vocab_size", 300)
    monkeypatch.setattr(vision, "PLACEHOLDER", 7)
    monkeypatch.setattr(chunking, "CHUNK_ROWS", 32)
    monkeypatch.setattr(ocr, "WINDOW", 1)
    monkeypatch.setattr(ocr, "PREPROCESSOR", {"size": {"height": 18, "width": 18}, "crop_to_patches": False})
    mm_item = MultiModalItem(FIRST_PSEUDO_TOKEN, 2, length, *size[::-1], vision.noise(*size).tobytes())
    request = ([5, 6, *[7] * length, 8], Sampler(), StopRule(3), {"logprobs": LOGPROBS, "mm_items": (mm_item,)})
    folder, flags = write(tmp_path), {"skip_tokenizer_init": True, "chunked_prefill_size": 5, "context_length": 64}
    backends = CudaBackend(device(), deterministic=False, graph_limit=2), ReferenceBackend()
    found, expected = (Engine(folder, backend, **flags).answers([request]) for backend in backends)
    assert len(expected[0].tokens) == 3
    assert_same(found, expected)
