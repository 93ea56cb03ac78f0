"""Reads from a model's config the traits that the compatibility table names."""

from headrace.config.compatibility import Trait
from headrace.models.config import ModelConfig
from headrace.models.vision.encoder import reads_images


def traits_of(config: ModelConfig) -> set[Trait]:
    architecture = config.architecture
    has = {
        Trait.EMBEDDING: config.embedding is not None,
        Trait.ENCODER: not architecture.causal,
        Trait.IMAGES: reads_images(architecture),
        Trait.DIFFUSION: architecture.diffusion is not None,
        Trait.SLIDING_WINDOW: architecture.kv.has_sliding_window,
        Trait.ANSWER_WINDOW: bool(architecture.answer_window),
        Trait.LATENT_ATTENTION: bool(architecture.heads.latent),
        Trait.INDEXER: architecture.kv.sparse_group is not None,
        Trait.NO_INDEXER: architecture.kv.sparse_group is None,
    }
    return {trait for trait in Trait if has[trait]}
