"""The mixture-of-experts (MoE) sublayer, which replaces a decoder layer's MLP."""

from msgspec.structs import replace

from headrace.backends.ops import Context, Expert, ExpertActivation, MoeRouting, Tensor
from headrace.core.errors import LaunchError
from headrace.models.layers.decoder import GatedMlp, LayerSpec


class RoutedExperts:
    """A router and its experts, whose inputs and outputs are `width` wide, or else have the hidden size."""

    def __init__(
        self,
        layer: LayerSpec,
        num_experts: int,
        intermediate: int,
        routing: MoeRouting,
        activation: ExpertActivation,
        router: str = "gate",
        width: int | None = None,
    ) -> None:
        weights, options, hidden, prefix = layer.weights, layer.options, layer.config.hidden_size, f"{layer.prefix}.mlp"
        self._ops = weights.ops
        self._router = weights.linear({f"{prefix}.{router}": num_experts}, hidden, options.mlp_bias, role="unquantized")
        modules = [f"{prefix}.experts.{index}" for index in range(num_experts)]
        experts = [_load_expert(layer, module, width or hidden, intermediate, activation) for module in modules]
        for projection in ("up_proj", "down_proj") if activation == "relu2" else ("gate_proj", "up_proj", "down_proj"):
            weights.require_same_storage([f"{module}.{projection}" for module in modules])
        routing = replace(routing, scale=routing.scale * options.residual_scale)
        self._moe_weights = self._ops.moe_weights(experts, routing, activation)

    def __call__(self, router_input: Tensor, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._ops.fused_moe(x, self._router(router_input), self._moe_weights, residual)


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
        self._ops = layer.weights.ops
        self._norm = layer.norm("post_attention_layernorm")
        self._shared_expert = GatedMlp(layer, "mlp.shared_experts", shared_size) if shared_size else None
        self._experts = RoutedExperts(layer, num_experts, intermediate, routing, layer.options.activation, router)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        normed = self._ops.rms_norm(x, self._norm)
        return self._experts(normed, normed, self._shared_expert(normed, x) if self._shared_expert else x)


class GatedSharedMoe:
    """Routed experts, plus a shared expert that is weighted by the sigmoid of a projection, as in Qwen3.5."""

    def __init__(
        self, layer: LayerSpec, num_experts: int, intermediate: int, routing: MoeRouting, shared_size: int
    ) -> None:
        weights, hidden, shared = layer.weights, layer.config.hidden_size, f"{layer.prefix}.mlp.shared_expert"
        self._ops, self._activation = weights.ops, layer.options.activation
        self._norm = layer.norm("post_attention_layernorm")
        self._shared_gate = weights.linear({f"{shared}_gate": 1}, hidden, role="gate")
        self._shared_up = weights.gated_linear(f"{shared}.gate_proj", f"{shared}.up_proj", shared_size, hidden)
        self._shared_down = weights.linear({f"{shared}.down_proj": hidden}, shared_size)
        self._experts = RoutedExperts(layer, num_experts, intermediate, routing, self._activation)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        normed = self._ops.rms_norm(x, self._norm)
        # The weight is applied before the down projection, which can then add the residual.
        inner = self._shared_up.gated(normed, self._activation)
        weighted = self._ops.apply_gate(inner, self._shared_gate(normed), "sigmoid")
        return self._experts(normed, normed, self._shared_down(weighted, x))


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


def _load_expert(layer: LayerSpec, prefix: str, width: int, intermediate: int, activation: ExpertActivation) -> Expert:
    weights, bias = layer.weights, layer.options.mlp_bias
    if activation == "relu2":
        up = weights.linear({f"{prefix}.up_proj": intermediate}, width, bias, role="expert")
    else:
        up = weights.gated_linear(f"{prefix}.gate_proj", f"{prefix}.up_proj", intermediate, width, bias, role="expert")
    down = weights.linear({f"{prefix}.down_proj": width}, intermediate, bias, role="expert")
    return Expert(up.weight, down.weight, up.bias, down.bias)
