"""Facts that are settled at launch."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from headrace.core.multimodal import ImageInfo
from headrace.core.step import pages_for

Pooling = Literal["first", "mean", "last"]  # over an input's tokens
BlockSize = Literal[2, 4, 8, 16, 32, 64, 128, 256]  # a page holds whole blocks, or a block whole pages
Token = Annotated[int, Meta(ge=0)]


class DiffusionInfo(Struct, frozen=True):
    """A diffusion model. A token sees its whole block and all earlier ones, and its logits are for its own position."""

    size: int
    mask_token: int  # stands where nothing has been drawn yet


class EmbeddingInfo(Struct, frozen=True, kw_only=True):
    """A model that gives one vector for each input, and no text."""

    pooling: Pooling
    normalize: bool
    width: int
    max_tokens: int  # the checkpoint's own choice, which may be below what its positions allow
    whole_prompts: bool  # an input runs in one step, and shares no prefix
    lower_case: bool
    token_types: int
    labels: tuple[str, ...]  # of a classifier, whose vector holds their logits
    sigmoid: bool  # turns a cross-encoder's logit into its score


class ModelInfo(Struct, frozen=True):
    """What the checkpoint says of itself."""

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
    blocks: DiffusionInfo | None = None


class Limits(Struct, frozen=True):
    """The launch arguments that were left to Headrace, resolved."""

    context_length: int
    max_total_tokens: int  # the KV pool, a whole number of pages
    max_running_requests: int
    chunked_prefill_size: int  # prompt tokens per step, always positive; decode tokens come on top
    max_adapters: int = 0  # LoRA slots; 0 where none can be loaded
    max_adapter_rank: int = 256
    max_window_tokens: int = 0  # the KV pool of the layers with a window, a whole number of pages; 0 without any
    window: int = 0  # how many tokens those layers see, a token's own included; 0 without any
    answer_window: int = 0  # a generated token sees the prompt and this many generated ones; 0 sees them all
    block: int = 0  # how many positions a diffusion model fills together; 0 for any other model
    # With a device pool, that of `max_total_tokens` is a host pool, from which steps only fetch what a buffer lacks.
    max_device_tokens: int = 0  # a whole number of pages; 0 without one
    device_buffer: int = 0  # the slots that a request keeps there while it decodes

    @property
    def step_tokens(self) -> int:
        """The most in one step. A diffusion request may bring the block that it has finished, and the next."""
        return self.chunked_prefill_size + self.max_running_requests * (2 * self.block or 1)

    @property
    def max_request_tokens(self) -> int:
        """The most that a prompt and its output may add up to."""
        return self.max_tokens_with(0)

    @property
    def answer_pages(self) -> int:
        """The most that an `answer_window` spans."""
        return pages_for(self.answer_window - 1) + 1

    def max_tokens_with(self, prompt: int) -> int:
        """`max_request_tokens` for one prompt. It may outgrow the pool if its answer's window fits beside it."""
        if self.answer_window and pages_for(prompt) + self.answer_pages <= pages_for(self.max_total_tokens):
            return self.context_length
        return min(self.context_length, self.max_device_tokens or self.max_total_tokens)


class EngineInfo(Struct, frozen=True):
    model: ModelInfo
    limits: Limits
    tokenizer_folder: str
    device: str  # "cpu" or "cuda"
    accelerator: str  # for people, such as "cpu (avx2, 2 threads)"
    kv_bytes: int
    provenance: str = ""  # for the tiered cache, a digest of all that determined the bits of KV at launch
