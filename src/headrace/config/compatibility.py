"""Which features exclude each other. A launch is checked against this table, and the manual prints it."""

from collections.abc import Set
from enum import Enum
from typing import Final, NamedTuple

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError


class Feature(Enum):
    """Something that the launch turns on. The value is its name in errors and in the manual."""

    SPECULATION = "--speculative-algorithm"
    DRAFT_MODEL = "--speculative-algorithm STANDALONE"
    HICACHE = "--enable-hierarchical-cache"
    HISPARSE = "--enable-hisparse"
    DISAGGREGATION = "--disaggregation-mode"
    TENSOR_PARALLEL = "--tp-size"
    DATA_PARALLEL = "--dp-size"
    MULTI_NODE = "--nnodes or --dist-init-addr"
    INT8_KV = "--kv-cache-dtype int8"
    NO_PREFIX_CACHE = "--disable-radix-cache"
    PREFILL_VERSIONS = "--enable-prefill-weight-versions"
    CUDA = "the cuda backend"


class Trait(Enum):
    """A property of the model, which its config decides."""

    EMBEDDING = "an embedding model (--is-embedding)"
    ENCODER = "an encoder model"
    IMAGES = "a model that reads images"
    DIFFUSION = "a diffusion model"
    SLIDING_WINDOW = "a model with a sliding_window"
    ANSWER_WINDOW = "a model with an answer window"
    LATENT_ATTENTION = "a model with latent attention"
    INDEXER = "a model with an indexer"
    NO_INDEXER = "a model without an indexer"


class Exclusion(NamedTuple):
    first: Feature | Trait
    second: Feature | Trait
    reason: str


# If a launch violates several exclusions, the error reports the first one in this table.
EXCLUSIONS: Final = (
    Exclusion(Feature.DATA_PARALLEL, Feature.MULTI_NODE, "replicas stay on one machine"),
    Exclusion(Feature.HISPARSE, Feature.TENSOR_PARALLEL, "the host pool is not split among ranks"),
    Exclusion(Feature.HISPARSE, Feature.DISAGGREGATION, "KV transfers do not read or write the host pool"),
    Exclusion(Feature.HISPARSE, Feature.SPECULATION, "a device buffer serves one token a step"),
    Exclusion(Feature.HISPARSE, Feature.HICACHE, "HiSparse turns off the prefix cache, which HiCache extends"),
    Exclusion(Feature.HISPARSE, Feature.CUDA, "there are no CUDA kernels for it; use --device cpu"),
    Exclusion(Feature.HISPARSE, Trait.NO_INDEXER, "it loads the tokens that an indexer selects, as in DeepSeek-V3.2"),
    Exclusion(Feature.HISPARSE, Trait.EMBEDDING, "it saves memory while decoding, and the model generates no tokens"),
    Exclusion(Feature.HICACHE, Feature.NO_PREFIX_CACHE, "HiCache extends the prefix cache"),
    Exclusion(Feature.INT8_KV, Feature.CUDA, "there are no CUDA kernels for it; use --device cpu"),
    Exclusion(Feature.INT8_KV, Trait.LATENT_ATTENTION, "its KV is compressed already"),
    Exclusion(Feature.CUDA, Trait.EMBEDDING, "pooling runs only on a CPU; use --device cpu"),
    Exclusion(Feature.CUDA, Trait.INDEXER, "there are no CUDA kernels for an indexer; use --device cpu"),
    Exclusion(Feature.TENSOR_PARALLEL, Trait.ENCODER, "only decoders are split among ranks; use --dp-size"),
    Exclusion(Feature.HICACHE, Trait.EMBEDDING, "HiCache is only for models that generate text"),
    Exclusion(Feature.SPECULATION, Trait.EMBEDDING, "the model generates no tokens"),
    Exclusion(Feature.DRAFT_MODEL, Trait.ANSWER_WINDOW, "a draft model needs pages for the whole answer; use NGRAM"),
    Exclusion(Feature.SPECULATION, Trait.DIFFUSION, "the model denoises whole blocks, and verifies no draft tokens"),
    Exclusion(Feature.DISAGGREGATION, Trait.DIFFUSION, "its prefill gives no first token to send to a decode worker"),
    Exclusion(Feature.HICACHE, Trait.DIFFUSION, "HiCache saves KV at once, and a block's KV changes until it is done"),
    Exclusion(Feature.PREFILL_VERSIONS, Trait.DIFFUSION, "a prompt's last tokens are computed in denoising steps"),
    Exclusion(Trait.EMBEDDING, Trait.DIFFUSION, "pooling is not implemented for block attention"),
    Exclusion(Trait.SLIDING_WINDOW, Trait.DIFFUSION, "block attention is not implemented with a window"),
    Exclusion(Trait.EMBEDDING, Trait.IMAGES, "embeddings are computed only from text; add --language-model-only"),
)


def check_compatibility(
    args: ModelArgs, traits: Set[Trait] = frozenset(), model_name: str = "", on_cuda: bool = False
) -> None:
    """Raises `LaunchError` if the launch has both sides of an exclusion.

    A launch learns its flags, its device and its model's traits at different times. It calls this with what it knows
    so far, so that each combination is refused as early as it can be.
    """
    present = _features(args, on_cuda) | traits
    for first, second, reason in EXCLUSIONS:
        if first in present and second in present:
            subject = f"{model_name}: " if first in traits or second in traits else ""
            raise LaunchError(f"{subject}{first.value} cannot be combined with {second.value}: {reason}")


def _features(args: ModelArgs, on_cuda: bool) -> set[Feature]:
    is_on = {
        Feature.SPECULATION: bool(args.speculative_algorithm),
        Feature.DRAFT_MODEL: args.speculative_algorithm == "STANDALONE",
        Feature.HICACHE: args.enable_hierarchical_cache,
        Feature.HISPARSE: args.enable_hisparse,
        Feature.DISAGGREGATION: args.disaggregation_mode != "null",
        Feature.TENSOR_PARALLEL: args.tp_size > 1,
        Feature.DATA_PARALLEL: args.dp_size > 1,
        Feature.MULTI_NODE: args.nnodes > 1 or bool(args.dist_init_addr),
        Feature.INT8_KV: args.kv_cache_dtype == "int8",
        Feature.NO_PREFIX_CACHE: args.disable_radix_cache,
        Feature.PREFILL_VERSIONS: args.enable_prefill_weight_versions,
        Feature.CUDA: on_cuda,
    }
    return {feature for feature in Feature if is_on[feature]}
