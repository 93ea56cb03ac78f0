"""Small models with the shapes of published ones, for the kernels that Llama does not use. The weights are blank."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from headrace.backends.backend import KvShape
from headrace.backends.dtypes import BFLOAT16
from headrace.backends.ops import Expert, HeadShape, LayerNorm, MoeRouting, Norm, PositionScale, StateShape
from headrace.backends.quantized import FP8, INT4_OFFSET, INT6, INT8, IQ3_S, MXFP4, Q2_K, Quantized, Scheme
from tests.backends.cpu.rig import windowed_shape
from tests.backends.recurrent import kv_shape, mixer
from tests.support.superblocks import random_superblocks

VOCABULARY = 128256  # sampling kernels are slow to compile and depend on it alone


def blank(outputs, inputs, scheme=None):
    def zeros(width, dtype):
        return np.broadcast_to(np.zeros((), dtype), (outputs, width))

    if scheme is None:
        return zeros(inputs, BFLOAT16)
    if scheme.factor != "none":
        return random_superblocks(scheme, 2, inputs).map_arrays(lambda array: zeros(array.shape[1], array.dtype))
    scales = zeros(inputs // scheme.block, np.float32 if scheme.code == "e4m3" else np.float16)
    return Quantized(scheme, zeros(inputs, np.uint8), scales, scales if scheme.offsets else None)


def vector(ops, size):
    return ops.vector(np.zeros(size, np.float32))


@dataclass(frozen=True)
class ModelShape:
    hidden: int
    inner: int
    heads: HeadShape
    activation: str = "silu"
    window: int = 0
    cap: float | None = None
    sinks: bool = False
    experts: int = 0
    routing: MoeRouting | None = None
    scheme: Scheme | None = None  # of the feed-forward weights
    vocabulary_scheme: Scheme | None = None
    block: int = 1
    answer_window: int = 0
    qk_norm: bool = False
    query_scale: PositionScale | None = None
    is_gemma4: bool = False  # adds value norms, scales, a gate and bidirectional images

    @property
    def kv(self):
        kv = windowed_shape(2, self.heads, self.window, (0,), self.answer_window, block=self.block)
        return replace(kv, bidirectional_image_layers=frozenset((0,) if self.is_gemma4 else ()))

    def build(self, ops):
        hidden, heads = self.hidden, self.heads
        table, norm = ops.matrix([blank(VOCABULARY, hidden, self.vocabulary_scheme)]), Norm(vector(ops, hidden), 1e-6)
        project = ops.matrix([blank((heads.query + 2 * heads.kv * (not heads.latent)) * heads.size, hidden)])
        rotary = ops.rotary(np.ones((heads.size - heads.latent) // 2, np.float32), 1)
        sinks = vector(ops, heads.query) if self.sinks else None
        qk_norms = [Norm(vector(ops, count * heads.size), 1e-6) for count in (heads.query, heads.kv)]
        key, key_norm = ops.matrix([blank(heads.size, hidden)]), Norm(vector(ops, heads.value_size), 1e-6)
        narrow, out = ops.matrix([blank(128, heads.value_size)] * heads.query), heads.query * min(128, heads.size)
        out = ops.matrix([blank(hidden, out if heads.latent else heads.query * heads.size)])
        up = ops.gated_matrix(*[blank(self.inner, hidden, self.scheme)] * 2)
        down, router = ops.matrix([blank(hidden, self.inner, self.scheme)]), ops.matrix([blank(self.experts, hidden)])
        biases = (vector(ops, 2 * self.inner), vector(ops, hidden)) if self.sinks else ()
        routing = replace(self.routing, expert_scales=vector(ops, self.experts)) if self.is_gemma4 else self.routing
        moe_weights = self.experts and ops.moe_weights(
            [Expert(up, down, *biases)] * self.experts, routing, self.activation
        )
        head_norms = [key_norm] * 3 * self.is_gemma4

        def attend(context, x, layer):
            queries = ops.linear(x, project)
            if heads.latent:
                queries = ops.latent_store(context, queries, ops.linear(x, key), layer, heads, rotary, key_norm)
            else:
                queries = ops.qk_norm(queries, *qk_norms) if self.qk_norm else queries
                queries = ops.rope_store(context, queries, layer, heads, rotary, *head_norms)
            if self.query_scale:
                queries = ops.scale_by_position(context, queries, self.query_scale)
            mixed = ops.attention(context, queries, layer, heads, 0.1, self.cap, sinks)
            return ops.head_linear(mixed, narrow) if heads.latent else mixed

        def forward(context):
            x = ops.embed(context, table)
            for layer in range(2):
                x = ops.linear(attend(context, ops.rms_norm(x, norm), layer), out, residual=x)
            normed = ops.rms_norm(x, norm)
            if moe_weights:
                x = ops.fused_moe(normed, ops.linear(normed, router), moe_weights, x)
            else:
                x = ops.rms_norm(ops.linear(ops.gated_linear(normed, up, self.activation), down), norm, x)
            if self.is_gemma4:
                x = ops.scale_add(ops.apply_gate(ops.scale_add(x, 0.5), normed, "gelu_tanh"), norm.weight, x)
            logits = ops.linear(ops.rms_norm(ops.select_logits_rows(context, x), norm), table)
            return ops.soft_cap(logits, self.cap) if self.cap else logits

        return forward


@dataclass(frozen=True)
class RecurrentModelShape:
    hidden: int
    state: StateShape

    @property
    def kv(self):
        return kv_shape(self.state, 2)

    def build(self, ops):
        table, norm = ops.matrix([blank(VOCABULARY, self.hidden)]), Norm(vector(ops, self.hidden), 1e-6)
        makers = (lambda outputs: ops.matrix([blank(outputs, self.hidden)]), lambda size, *_: vector(ops, size))
        mixers = [mixer(ops, self.state, layer, *makers) for layer in range(2)]
        out = ops.matrix([blank(self.hidden, self.state.value_width)])

        def forward(context):
            x = ops.embed(context, table)
            for mix in mixers:
                x = ops.linear(mix(context, ops.rms_norm(x, norm)), out, residual=x)
            return ops.linear(ops.rms_norm(ops.select_logits_rows(context, x), norm), table)

        return forward


MODEL_SHAPES = {
    "qwen3.5-35b-a3b": RecurrentModelShape(2048, StateShape("gated_delta_net", 16, 32, 128, 128, 4)),
    "nemotron-h-56b": RecurrentModelShape(8192, StateShape("mamba2", 8, 256, 256, 64, 4)),
    "granite-4-h-small": RecurrentModelShape(4096, StateShape("mamba2", 1, 128, 128, 64, 4)),
    "lfm2-1.2b": RecurrentModelShape(2048, StateShape("short_conv", 32, 32, 0, 64, 3)),
    "gemma-2-9b-int4": ModelShape(
        3584, 14336, HeadShape(16, 8, 256), "gelu_tanh", 4096, 50.0, scheme=INT4_OFFSET, vocabulary_scheme=INT6
    ),
    "gemma-4-26b-a4b": ModelShape(
        2816, 704, HeadShape(16, 2, 512), "gelu_tanh", 1024, experts=128, routing=MoeRouting(8), is_gemma4=True
    ),
    "gpt-oss-20b": ModelShape(
        2880, 2880, HeadShape(64, 8, 64), "clamped", 128, sinks=True, experts=32, routing=MoeRouting(4), scheme=MXFP4
    ),
    "qwen3-30b-a3b": ModelShape(
        2048, 768, HeadShape(32, 4, 128), experts=128, routing=MoeRouting(8), vocabulary_scheme=INT8
    ),
    "qwen3-30b-a3b-iq3": ModelShape(
        2048, 768, HeadShape(32, 4, 128), experts=128, routing=MoeRouting(8), scheme=IQ3_S, vocabulary_scheme=Q2_K
    ),
    "olmo-2-with-scaled-queries": ModelShape(
        5120, 27648, HeadShape(40, 8, 128), qk_norm=True, query_scale=PositionScale(0.1, 16384)
    ),
    "llada2-mini": ModelShape(
        2048, 512, HeadShape(16, 4, 128), experts=256, routing=MoeRouting(8, "sigmoid"), block=32
    ),
    "unlimited-ocr": ModelShape(
        1280, 896, HeadShape(10, 10, 128), experts=64, routing=MoeRouting(6), answer_window=128
    ),
    "deepseek-v3": ModelShape(
        7168,
        2048,
        HeadShape(128, 1, 576, latent=512),
        experts=256,
        routing=MoeRouting(8, "sigmoid", num_groups=8, top_k_groups=4),
        scheme=FP8,
    ),
}

VISION_KV = KvShape.uniform(1, HeadShape(16, 16, 80))  # Qwen2.5-VL's


def vision_encoder(ops):
    heads, width = VISION_KV.groups[0].heads, 1280
    norm, qkv = LayerNorm(Norm(vector(ops, width), 1e-6), vector(ops, width)), ops.matrix([blank(3 * width, width)])
    rotary = ops.rotary(np.ones(40, np.float32), 1, np.arange(40, dtype=np.int32) // 20)

    def stage(context):
        x = ops.linear(ops.layer_norm(ops.input_embeddings(context, width), norm), qkv)
        return ops.activate(
            ops.bidirectional_attention(context, ops.rope_store(context, x, 0, heads, rotary), 0, heads, 1), "gelu"
        )

    return stage
