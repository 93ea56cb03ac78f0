"""The mixture-of-experts (MoE) sublayer, which replaces a decoder layer's MLP."""

from headrace.backends.ops import Context, Expert, MoeRouting, Tensor
from headrace.core.errors import LaunchError
from headrace.models.layers.decoder import GatedMlp, LayerSpec


class SparseMoe:
    """Routed experts, plus a shared expert that every token goes through if `shared_size` is not zero."""

    def __init__(
        self,
        layer: LayerSpec,
        num_experts: int,
        intermediate: int,
        routing: MoeRouting,
        router: str = "gate",
        shared_size: int = 0,
    ) -> None:
        weights, options, hidden, prefix = layer.weights, layer.options, layer.config.hidden_size, f"{layer.prefix}.mlp"
        self._ops = weights.ops
        self._norm = layer.norm("post_attention_layernorm")
        self._router = weights.linear({f"{prefix}.{router}": num_experts}, hidden, options.mlp_bias, role="unquantized")
        self._shared_expert = GatedMlp(layer, "mlp.shared_experts", shared_size) if shared_size else None
        experts = [_load_expert(layer, f"{prefix}.experts.{index}", intermediate) for index in range(num_experts)]
        for module in ("gate_proj", "down_proj"):
            weights.require_same_storage([f"{prefix}.experts.{index}.{module}" for index in range(num_experts)])
        self._moe_weights = self._ops.moe_weights(experts, routing, options.activation)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        normed = self._ops.rms_norm(x, self._norm)
        residual = self._shared_expert(normed, x) if self._shared_expert else x
        return self._ops.fused_moe(normed, self._router(normed), self._moe_weights, residual)


def check_top_k(top_k: int, num_experts: int) -> None:
    if top_k > num_experts:
        raise LaunchError(f"num_experts_per_tok is {top_k}, but a token has {num_experts} experts to choose from")


def check_groups(top_k: int, num_experts: int, n_group: int, topk_group: int, field: str) -> None:
    """Validates group-limited routing. `field` is the name of the config field that holds `num_experts`.

    The experts are divided into `n_group` equal groups. Each token first picks its `topk_group` best groups, and then
    its `top_k` experts from within those groups.
    """
    group_size, remainder = divmod(num_experts, n_group)
    if remainder or group_size < 2 or topk_group > n_group:
        raise LaunchError(f"n_group must be at least topk_group, and divide {field} into groups of 2 or more")
    check_top_k(top_k, topk_group * group_size)


def _load_expert(layer: LayerSpec, prefix: str, intermediate: int) -> Expert:
    weights, hidden, bias = layer.weights, layer.config.hidden_size, layer.options.mlp_bias
    gate_up = weights.gated_linear(
        f"{prefix}.gate_proj", f"{prefix}.up_proj", intermediate, hidden, bias, role="expert"
    )
    down = weights.linear({f"{prefix}.down_proj": hidden}, intermediate, bias, role="expert")
    return Expert(gate_up.weight, down.weight, gate_up.bias, down.bias)
