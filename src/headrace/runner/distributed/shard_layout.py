"""Which part of each tensor a rank holds."""

from itertools import accumulate, pairwise
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.backends.ops import Heads, HostMatrix, LoraWeights
from headrace.backends.quantized import INPUT_MULTIPLE, Quantized, dense
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture
from headrace.models.families.deepseek import DeepseekV3
from headrace.models.families.llada2 import Llada2
from headrace.models.families.qwen import Qwen3Moe
from headrace.models.vision.encoder import MultiModalModel

_VOCABULARY: Final = ("embed_tokens.weight", "lm_head.weight")
_BLANK_TOKENS: Final = 64  # the vocabulary of every rank but the first


class Cut(Struct, frozen=True):
    """Some of a tensor's outputs (axis 0) or inputs (axis 1)."""

    axis: int
    span: range
    length: int  # of the whole axis

    @property
    def index(self) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(self.span.start, self.span.stop))

    def widen(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """From a part's shape to the whole tensor's."""
        return (*shape[: self.axis], self.length, *shape[self.axis + 1 :])

    def of(self, values: HostMatrix) -> HostMatrix:
        if not isinstance(values, Quantized):
            return values[self.index]
        part = values.columns(self.span) if self.axis else values.rows(self.index[0])
        return part or dense(values)[self.index]

    def of_adapter(self, pair: LoraWeights) -> LoraWeights:
        return replace(pair, down=pair.down[self.index]) if self.axis else replace(pair, up=pair.up[self.index])


class Shard(Struct, frozen=True):
    """A rank's heads and its stretch of each MLP and expert. Rank 0 alone has the embeddings and the output head."""

    whole: Architecture
    rank: int
    queries: range
    kv: range
    inner: range
    expert: range

    @property
    def architecture(self) -> Architecture:
        """The smaller model that this rank builds."""
        whole = self.whole
        if isinstance(whole, Qwen3Moe | DeepseekV3 | Llada2):
            whole = replace(whole, moe_intermediate_size=len(self.expert))
        return replace(
            whole,
            num_attention_heads=len(self.queries),
            num_key_value_heads=len(self.kv),
            head_dim=whole.heads.size,
            intermediate_size=len(self.inner),
            vocab_size=min(whole.vocab_size, _BLANK_TOKENS) if self.rank else whole.vocab_size,
        )

    def holds(self, name: str) -> bool:
        return self.rank == 0 or not name.endswith(_VOCABULARY)

    def cut(self, name: str) -> Cut | None:
        """None for a tensor that is not split."""
        whole, heads = self.whole, self.whole.heads
        query = value = heads.size
        inner = self.inner, whole.intermediate_size
        if ".experts." in name:
            inner = self.expert, _expert_units(whole)
        if isinstance(whole, DeepseekV3):
            query, value = whole.qk_nope_head_dim + whole.qk_rope_head_dim, whole.v_head_dim
        if isinstance(whole, DeepseekV3 | Llada2) and ".shared_experts." in name:
            inner = _scaled(self.expert, whole.n_shared_experts), _expert_units(whole) * whole.n_shared_experts
        match name.split(".")[-2:]:
            case ["q_proj" | "q_b_proj", _]:
                return self._by_head(0, query)
            case ["k_proj" | "v_proj", _]:
                return Cut(0, _scaled(self.kv, heads.size), heads.kv * heads.size)
            case ["kv_b_proj", absorbed]:
                return self._by_head(0, heads.size if absorbed == "keys" else value)
            case [_, "sinks"]:
                return self._by_head(0, 1)
            case ["o_proj", "weight"]:
                return self._by_head(1, value)
            case ["gate_proj" | "up_proj", _]:
                return Cut(0, *inner)
            case ["down_proj", "weight"]:
                return Cut(1, *inner)
        return None

    def _by_head(self, axis: int, size: int) -> Cut:
        return Cut(axis, _scaled(self.queries, size), self.whole.heads.query * size)


def split(whole: Architecture, ranks: int) -> list[Shard]:
    heads, inner, expert = whole.heads, whole.intermediate_size, _expert_units(whole)
    if isinstance(whole, MultiModalModel):
        raise LaunchError(f"--tp-size {ranks} does not split {whole.model_type}, which reads images; use --dp-size")
    if not whole.causal:
        raise LaunchError(f"--tp-size {ranks} splits only decoders, not {whole.model_type}; use --dp-size")
    for count, parts in (heads.query, "attention heads"), (inner, "MLP units"), (expert, "units in an expert"):
        if ranks > count:
            raise LaunchError(f"--tp-size {ranks} is more than the model's {count} {parts}")
    shares = zip(_split_heads(heads, ranks), _stretches(inner, ranks), _stretches(expert, ranks), strict=True)
    return [Shard(whole, rank, *own, units, of_expert) for rank, (own, units, of_expert) in enumerate(shares)]


def _expert_units(whole: Architecture) -> int:
    return whole.moe_intermediate_size if isinstance(whole, Qwen3Moe | DeepseekV3 | Llada2) else whole.intermediate_size


def _stretches(units: int, ranks: int) -> list[range]:
    grain = INPUT_MULTIPLE if units >= ranks * INPUT_MULTIPLE else 1  # so that no quantised block is cut
    *first, last = (_scaled(each, grain) for each in _even(units // grain, ranks))
    return [*first, range(last.start, units)]


def _split_heads(heads: Heads, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. With more ranks than KV heads, several keep a copy of the same one."""
    group = heads.query // heads.kv
    if ranks <= heads.kv:
        return [(_scaled(kv, group), kv) for kv in _even(heads.kv, ranks)]
    return [
        (queries, range(head, head + 1))
        for head, sharers in enumerate(_even(ranks, heads.kv))
        for queries in _even(group, len(sharers), start=head * group)
    ]


def _even(count: int, parts: int, start: int = 0) -> list[range]:
    """The smaller parts come first, since rank 0 has other work too."""
    sizes = [(count + part) // parts for part in range(parts)]
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=start))]


def _scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)
