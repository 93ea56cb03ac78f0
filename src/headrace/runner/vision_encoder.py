"""Loads a model's vision tower."""

import logging
from typing import Final

from headrace.backends.backend import Backend, EncodingBackend, KvShape
from headrace.config.server_args import ServerArgs
from headrace.core.errors import LaunchError
from headrace.core.info import Limits
from headrace.core.multimodal import DynamicResolutionLayout, ImageInfo
from headrace.models.architecture import Architecture
from headrace.models.config import ModelConfig
from headrace.models.loading.source import locate
from headrace.models.loading.weights import Weights
from headrace.models.vision.encoder import PREPROCESSOR_FILES, MultiModalModel, read_image_info
from headrace.runner.encoder_cache import EncoderCache
from headrace.runner.multimodal import Images

logger = logging.getLogger(__name__)

_ROW_COPIES: Final = 16  # a pass's activations, in rows of the tower's width


def image_info(args: ServerArgs, config: ModelConfig) -> ImageInfo | None:
    family = config.architecture
    if not isinstance(family, MultiModalModel):
        if args.mm_process_config:
            logger.warning("--mm-process-config has no effect, because %s reads no images here", config.name)
        return None
    if config.embedding:
        raise LaunchError(f"{config.name} reads images, which --is-embedding does not support")
    source = locate(args.model_path, args.revision, lambda _: ["config.json"])
    newer, usual = PREPROCESSOR_FILES
    source.fetch_optional([usual], rare=[newer])
    info = read_image_info(family, source.folder, args.mm_process_config)
    if info.placeholder >= family.vocab_size:
        raise LaunchError(f"image_token_id {info.placeholder} is outside the vocabulary of {family.vocab_size}")
    return info


def _working_bytes(kv: KvShape, limits: Limits) -> int:
    row = kv.heads.query * kv.heads.size * 4
    return limits.max_total_tokens * kv.bytes_per_token + limits.chunked_prefill_size * _ROW_COPIES * row


class VisionEncoder:
    def __init__(
        self, args: ServerArgs, family: Architecture, info: ImageInfo, weights: Weights, backend: Backend
    ) -> None:
        assert isinstance(family, MultiModalModel)
        assert isinstance(backend, EncodingBackend)
        self._tower = family.build_tower(weights, info, args.context_length or family.rope.context_length)
        self._info = info
        self._backend = backend
        heads = family.heads
        inner = 2 * (heads.query + heads.kv) * heads.size + 3 * family.intermediate_size
        self._token_products = family.num_hidden_layers * family.hidden_size * inner

    @property
    def working_bytes(self) -> int:
        return sum(_working_bytes(each.kv, each.limits) for each in self._tower.passes)

    def compile(self, limits: Limits) -> Images:
        encoders = {
            each: self._backend.compile_encoder(each.forwards, each.kv, each.limits) for each in self._tower.passes
        }
        mm_items = EncoderCache(self._tower, encoders, limits.chunked_prefill_size * self._token_products)
        return Images(mm_items, self._info, has_axes=isinstance(self._info.layout, DynamicResolutionLayout))
