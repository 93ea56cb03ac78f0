"""Facts that are settled at launch."""

from msgspec import Struct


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


class Limits(Struct, frozen=True):
    """The launch arguments that were left to Headrace, resolved."""

    context_length: int
    max_total_tokens: int  # the KV pool, a whole number of pages
    max_running_requests: int
    chunked_prefill_size: int  # prompt tokens per step, always positive; decode tokens come on top

    @property
    def max_request_tokens(self) -> int:
        """The most that a prompt and its output may add up to."""
        return min(self.context_length, self.max_total_tokens)


class EngineInfo(Struct, frozen=True):
    model: ModelInfo
    limits: Limits
    tokenizer_folder: str
    device: str  # "cpu" or "cuda"
    accelerator: str  # for people, such as "cpu (avx2, 2 threads)"
    kv_bytes: int
