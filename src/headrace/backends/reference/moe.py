"""Routes one token to its experts, and sums their outputs."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.ops import Expert, ExpertActivation, Matrix, MoeRouting, Vector
from headrace.backends.reference.activations import ACTIVATIONS, gated
from headrace.backends.reference.kv import Floats
from headrace.backends.reference.matrix import unwrap_matrix


class ReferenceMoe(Struct):
    """What a `MoeWeights` handle holds."""

    experts: Sequence[Expert]
    routing: MoeRouting
    activation: ExpertActivation

    def __call__(self, row: Floats, logits: Floats) -> Floats:
        chosen, weights = route(logits, self.routing)
        outputs = []
        for expert in (self.experts[index] for index in chosen):
            up = _linear(row, expert.up, expert.up_bias)
            inner = ACTIVATIONS["relu2"](up) if self.activation == "relu2" else gated(up, self.activation)
            outputs.append(_linear(inner, expert.down, expert.down_bias))
        return weights @ np.stack(outputs)


def route(logits: Floats, routing: MoeRouting) -> tuple[NDArray[np.intp], Floats]:
    powers = np.exp(logits - logits.max())
    scores = powers / powers.sum() if routing.scoring == "softmax" else ACTIVATIONS["sigmoid"](logits)
    bias = 0 if routing.bias is None else cast(Floats, routing.bias)
    biased_scores = (scores + bias).reshape(routing.num_groups, -1)  # [groups, experts of a group]
    group_scores = np.sort(biased_scores)[:, -2:].sum(axis=1)
    dropped_groups = _ranked(group_scores)[routing.top_k_groups :]
    biased_scores[dropped_groups] = -np.inf
    chosen = _ranked(biased_scores.ravel())[: routing.top_k]
    weights = scores[chosen] / (scores[chosen].sum() + 1e-20 if routing.renormalize else 1)
    if routing.expert_scales is not None:
        weights *= cast(Floats, routing.expert_scales)[chosen]
    return chosen, np.asarray(weights * (np.nan if np.isnan(logits).any() else routing.scale), np.float32)


def _ranked(values: Floats) -> NDArray[np.intp]:
    return np.argsort(-values, kind="stable")


def _linear(row: Floats, weight: Matrix, bias: Vector | None) -> Floats:
    product = unwrap_matrix(weight).values @ row
    return product if bias is None else product + cast(Floats, bias)
