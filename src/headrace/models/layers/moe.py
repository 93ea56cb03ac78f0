"""The block that takes an MLP's place in a mixture of experts."""

from headrace.backends.ops import Context, Expert, MoeRouting, Tensor
from headrace.core.errors import LaunchError
from headrace.models.layers.decoder import Gated, Layer


class Experts:
    """`count` experts of `inner` units each, beside an MLP of `shared` units that every token goes through."""

    def __init__(
        self, layer: Layer, count: int, inner: int, routing: MoeRouting, router: str = "gate", shared: int = 0
    ) -> None:
        weights, variant, hidden, at = layer.weights, layer.variant, layer.config.hidden_size, f"{layer.at}.mlp"
        self._ops = weights.ops
        self._norm = layer.norm("post_attention_layernorm")
        self._router = weights.linear({f"{at}.{router}": count}, hidden, variant.mlp_bias, role="exact")
        self._shared = Gated(layer, "mlp.shared_experts", shared) if shared else None
        experts = [_expert(layer, f"{at}.experts.{index}", inner) for index in range(count)]
        for module in ("gate_proj", "down_proj"):
            weights.require_alike([f"{at}.experts.{index}.{module}" for index in range(count)])
        self._mixture = self._ops.mixture(experts, routing, variant.activation)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        normed = self._ops.rms_norm(x, self._norm)
        residual = self._shared(normed, x) if self._shared else x
        return self._ops.mix(normed, self._router(normed), self._mixture, residual)


def check_choice(chosen: int, among: int) -> None:
    if chosen > among:
        raise LaunchError(f"num_experts_per_tok is {chosen}, but a token has {among} experts to choose from")


def check_groups(chosen: int, count: int, groups: int, kept: int, count_name: str) -> None:
    size, left_over = divmod(count, groups)
    if left_over or size < 2 or kept > groups:
        raise LaunchError(f"n_group must be at least topk_group, and divide {count_name} into pairs or more")
    check_choice(chosen, kept * size)


def _expert(layer: Layer, at: str, inner: int) -> Expert:
    weights, hidden, bias = layer.weights, layer.config.hidden_size, layer.variant.mlp_bias
    up = weights.gated_linear(f"{at}.gate_proj", f"{at}.up_proj", inner, hidden, bias, role="expert")
    down = weights.linear({f"{at}.down_proj": hidden}, inner, bias, role="expert")
    return Expert(up.weight, down.weight, up.bias, down.bias)
