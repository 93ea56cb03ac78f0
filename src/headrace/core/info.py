"""Facts about the model and the engine's limits, which are fixed at launch."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from headrace.core.multimodal import ImageInfo
from headrace.core.step import pages_for

Pooling = Literal["first", "mean", "last"]  # over an input's tokens
BlockSize = Literal[2, 4, 8, 16, 32, 64, 128, 256]  # a page holds whole blocks, or a block whole pages
Token = Annotated[int, Meta(ge=0)]


class DiffusionInfo(Struct, frozen=True):
    """Describes a block diffusion model.

    A token attends to its whole block and all earlier blocks, and its logits predict its own position.
    """

    size: int  # tokens in a block
    mask_token: int  # fills the positions that have not been sampled yet


class EmbeddingInfo(Struct, frozen=True, kw_only=True):
    """Describes a model that returns one vector for each input, and generates no text."""

    pooling: Pooling
    normalize: bool
    width: int
    max_tokens: int  # the checkpoint's own limit, which may be below what its position embeddings allow
    whole_prompts: bool  # an input must run in one step, without chunked prefill or the prefix cache
    lower_case: bool
    token_types: int
    labels: tuple[str, ...]  # a classifier's labels; the output vector holds their logits
    sigmoid: bool  # whether a sigmoid turns a cross-encoder's logit into its score


class ModelInfo(Struct, frozen=True):
    """What the checkpoint's files say about the model."""

    model_type: str
    architectures: tuple[str, ...]
    vocab_size: int
    eos_token_ids: tuple[int, ...]  # from both `config.json` and `generation_config.json`
    bos_token_id: int | None
    pad_token_id: int | None
    sampling_defaults: dict[str, float]  # any of temperature, top_p, top_k, min_p and repetition_penalty
    dtype: str  # of the weights in memory
    weight_bytes: int
    embedding: EmbeddingInfo | None = None
    load_format: str = "safetensors"
    images: ImageInfo | None = None
    diffusion: DiffusionInfo | None = None


class Limits(Struct, frozen=True):
    """The engine's capacities, with every launch argument that was left unset resolved to a number."""

    context_length: int
    max_total_tokens: int  # the KV cache's capacity, a whole number of pages
    max_running_requests: int
    chunked_prefill_size: int  # prompt tokens per step, always positive; decode tokens come on top
    max_adapters: int = 0  # LoRA adapter slots; 0 if LoRA is off
    max_adapter_rank: int = 256
    # the capacity of the sliding-window layers' KV pool, in whole pages; 0 without such layers
    max_window_tokens: int = 0
    window: int = 0  # the sliding window in tokens, including the attending token; 0 without such layers
    answer_window: int = 0  # a generated token attends to the prompt and this many generated tokens; 0 means all
    block: int = 0  # a diffusion model's block size; 0 for any other model
    # Under HiSparse, `max_total_tokens` sizes the host pool, and a step fetches only what a device buffer lacks.
    max_device_tokens: int = 0  # the device pool's capacity, in whole pages; 0 without HiSparse
    device_buffer: int = 0  # the device KV slots that a request keeps while it decodes

    @property
    def step_tokens(self) -> int:
        """The maximum number of tokens in one step.

        A diffusion request may bring both its finished block and the next one.
        """
        return self.chunked_prefill_size + self.max_running_requests * (2 * self.block or 1)

    @property
    def max_request_tokens(self) -> int:
        """The maximum length of a prompt and its output together."""
        return self.max_tokens_with(0)

    @property
    def answer_pages(self) -> int:
        """The maximum number of pages that the answer window spans."""
        return pages_for(self.answer_window - 1) + 1

    def max_tokens_with(self, prompt: int) -> int:
        """Returns `max_request_tokens` for a prompt of this length.

        A request may outgrow the KV cache if its answer window fits beside its prompt.
        """
        if self.answer_window and pages_for(prompt) + self.answer_pages <= pages_for(self.max_total_tokens):
            return self.context_length
        return min(self.context_length, self.max_device_tokens or self.max_total_tokens)


class EngineInfo(Struct, frozen=True):
    model: ModelInfo
    limits: Limits
    tokenizer_folder: str
    device: str  # "cpu" or "cuda"
    accelerator: str  # for display, such as "cpu (avx2, 2 threads)"
    kv_bytes: int
    provenance: str = ""  # for HiCache: a hash of everything at launch that determines the KV cache's bits
