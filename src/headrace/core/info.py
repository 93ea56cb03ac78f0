"""Facts about the model and the engine's limits, which are fixed at launch."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from headrace.core.cache_group import CacheKind, PoolSpec
from headrace.core.multimodal import ImageInfo
from headrace.core.step import pages_for, pages_spanned

Pooling = Literal["first", "mean", "last"]  # how the vectors of an input's tokens become one
# The sizes that a diffusion model's block may have. With a power of two, either a KV page holds whole blocks or a block
# covers whole KV pages.
BlockSize = Literal[2, 4, 8, 16, 32, 64, 128, 256]
Token = Annotated[int, Meta(ge=0)]


class DiffusionInfo(Struct, frozen=True):
    """Describes a block diffusion model.

    A token attends to its whole block and all earlier blocks, and its logits predict its own position.
    """

    size: int  # the number of tokens in a block
    mask_token: int  # the token that fills the positions that have not been sampled yet


class EmbeddingInfo(Struct, frozen=True, kw_only=True):
    """Describes a model that returns one vector for each input, and generates no text."""

    pooling: Pooling
    normalize: bool
    width: int  # the length of the output vector
    max_tokens: int  # the checkpoint's own limit, which may be below what its position embeddings allow
    whole_prompts: bool  # whether an input must run in one step, without chunked prefill or the prefix cache
    lower_case: bool  # whether texts are lower-cased before they are tokenized
    token_types: int  # the number of token type ids that the model knows
    labels: tuple[str, ...]  # a classifier's labels; the output vector holds their logits
    sigmoid: bool  # whether a sigmoid turns a cross-encoder's logit into its score


class ModelInfo(Struct, frozen=True):
    """What the checkpoint's files say about the model."""

    model_type: str
    architectures: tuple[str, ...]
    vocab_size: int
    eos_token_ids: tuple[int, ...]  # the EOS ids of both `config.json` and `generation_config.json`
    bos_token_id: int | None
    pad_token_id: int | None
    sampling_defaults: dict[str, float]  # any of temperature, top_p, top_k, min_p and repetition_penalty
    dtype: str  # the dtype of the weights in memory
    weight_bytes: int
    embedding: EmbeddingInfo | None = None
    load_format: str = "safetensors"
    images: ImageInfo | None = None
    diffusion: DiffusionInfo | None = None
    suppressed_token_ids: tuple[int, ...] = ()  # tokens that are never sampled, such as Gemma 4's end-of-image marker


class Limits(Struct, frozen=True):
    """The engine's capacities, with every launch argument that was left unset resolved to a number."""

    context_length: int
    pools: tuple[PoolSpec, ...]  # the KV pool of each cache group
    max_running_requests: int
    chunked_prefill_size: int  # the positive number of prompt tokens in a step; decode tokens come on top
    max_adapters: int = 0  # LoRA adapter slots; 0 if LoRA is off
    max_adapter_rank: int = 256
    block: int = 0  # a diffusion model's block size; 0 for any other model

    @property
    def max_total_tokens(self) -> int:
        """The capacity of the primary cache group's pool."""
        return self.pools[0].tokens

    @property
    def max_sequence_tokens(self) -> int:
        """The capacity of the smallest pool that must hold a whole prompt."""
        return min(pool.tokens for pool in self.pools if not (pool.sliding_window or pool.state_slots))

    @property
    def recurrent_group(self) -> int | None:
        """The index of the cache group that holds recurrent state, if the model has one."""
        return next((index for index, pool in enumerate(self.pools) if pool.kind is CacheKind.RECURRENT), None)

    @property
    def has_answer_window(self) -> bool:
        return any(pool.kind is CacheKind.ANSWER_WINDOW for pool in self.pools)

    @property
    def step_tokens(self) -> int:
        """The maximum number of tokens in one step.

        Beside the prefill tokens, each running request adds one token. A diffusion model's request may instead add two
        blocks: the block that it has just finished, and the next one.
        """
        return self.chunked_prefill_size + self.max_running_requests * (2 * self.block or 1)

    @property
    def max_request_tokens(self) -> int:
        """The maximum length of a prompt and its output together."""
        return self.max_tokens_with(0)

    def max_tokens_with(self, prompt: int) -> int:
        """Returns the maximum length of a prompt and its output together, for a prompt of `prompt` tokens.

        Most pools must hold the whole sequence, and so limit its length. A sliding-window pool never does, because it
        reuses pages. Neither does a pool of recurrent states, or an answer-window pool that has room for this prompt
        and one window.
        """
        longest = self.context_length
        for pool in self.pools:
            recycles_pages = pool.kind is CacheKind.ANSWER_WINDOW and (
                pages_for(prompt) + pages_spanned(pool.window) <= pages_for(pool.tokens)
            )
            if not (recycles_pages or pool.sliding_window or pool.state_slots):
                longest = min(longest, pool.tokens)
        return longest


class EngineInfo(Struct, frozen=True):
    model: ModelInfo
    limits: Limits
    tokenizer_folder: str
    device: str  # "cpu" or "cuda"
    accelerator: str  # a description for display, such as "cpu (avx2, 2 threads)"
    kv_bytes: int
    # A hash of everything at launch that determines the exact values of the KV. HiCache stores pages under this hash.
    provenance: str = ""
