"""Which part of each tensor a rank holds."""

from itertools import accumulate, pairwise
from typing import Final

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from headrace.backends.ops import Heads, HostMatrix, LowRank
from headrace.backends.quantized import INPUT_MULTIPLE, Quantized, dense
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture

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
        if self.axis and (self.span.start % INPUT_MULTIPLE or self.span.stop % INPUT_MULTIPLE):
            return dense(values)[self.index]
        block = values.scheme.block
        blocks = np.s_[:, self.span.start // block : self.span.stop // block] if self.axis else self.index
        offsets = None if values.offsets is None else values.offsets[blocks]
        return Quantized(values.scheme, values.codes[self.index], values.scales[blocks], offsets)

    def of_adapter(self, pair: LowRank) -> LowRank:
        return replace(pair, down=pair.down[self.index]) if self.axis else replace(pair, up=pair.up[self.index])


class Shard(Struct, frozen=True):
    """A rank's heads and its stretch of the MLP. Rank 0 alone has the embeddings and the output head."""

    whole: Architecture
    rank: int
    queries: range
    kv: range
    inner: range

    @property
    def architecture(self) -> Architecture:
        """The smaller model that this rank builds."""
        whole = self.whole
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
        heads = self.whole.heads
        queries = _scaled(self.queries, heads.size), heads.query * heads.size
        inner = self.inner, self.whole.intermediate_size
        match name.split(".")[-2:]:
            case ["q_proj", _]:
                return Cut(0, *queries)
            case ["k_proj" | "v_proj", _]:
                return Cut(0, _scaled(self.kv, heads.size), heads.kv * heads.size)
            case ["o_proj", "weight"]:
                return Cut(1, *queries)
            case ["gate_proj" | "up_proj", _]:
                return Cut(0, *inner)
            case ["down_proj", "weight"]:
                return Cut(1, *inner)
        return None


def split(whole: Architecture, ranks: int) -> list[Shard]:
    heads, inner = whole.heads, whole.intermediate_size
    if not whole.causal:
        raise LaunchError(f"--tp-size {ranks} splits only decoders, not {whole.model_type}; use --dp-size")
    for count, parts in (heads.query, "attention heads"), (inner, "MLP units"):
        if ranks > count:
            raise LaunchError(f"--tp-size {ranks} is more than the model's {count} {parts}")
    grain = INPUT_MULTIPLE if inner >= ranks * INPUT_MULTIPLE else 1  # so that no quantised block is cut
    stretches = [_scaled(each, grain) for each in _even(inner // grain, ranks)]
    stretches[-1] = range(stretches[-1].start, inner)
    return [
        Shard(whole, rank, queries, kv, stretch)
        for rank, ((queries, kv), stretch) in enumerate(zip(_split_heads(heads, ranks), stretches, strict=True))
    ]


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
