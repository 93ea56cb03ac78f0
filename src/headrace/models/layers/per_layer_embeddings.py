"""Gemma's per-layer embeddings (PLE): a small second embedding for each token and layer, added after that layer."""

from functools import partial

from headrace.backends.ops import Context, Tensor
from headrace.models.architecture import Architecture
from headrace.models.layers.decoder import Epilogue
from headrace.models.weights.loader import Weights


class PerLayerEmbeddings:
    """Computes each layer's extra input at the start of a forward pass, and returns the functions that add them.

    A layer's input is the sum of two vectors of `width` values: the token's entry in a second embedding table, and a
    normalized projection of its main embedding. An image has no entries in the table, so its tokens use those of
    `image_token`.

    The reference model multiplies by a constant before two of the norms. An RMSNorm of `c * x` equals that of `x` with
    its epsilon divided by `c * c`, so those multiplications are folded into the epsilons.
    """

    def __init__(self, config: Architecture, weights: Weights, width: int, image_token: int) -> None:
        hidden, eps, layers = config.hidden_size, config.rms_norm_eps, range(config.num_hidden_layers)
        self._ops, self._width, self._image_token = weights.ops, width, image_token
        table = {"model.embed_tokens_per_layer": config.vocab_size}
        self._table = weights.linear(table, len(layers) * width, role="embedding").weight
        self._projection = weights.linear({"model.per_layer_model_projection": len(layers) * width}, hidden)
        self._norm = weights.norm("model.per_layer_projection_norm", width, eps * hidden)  # c = hidden ** -0.5
        self._layers = [
            (
                weights.linear({f"{prefix}.per_layer_input_gate": width}, hidden),
                weights.linear({f"{prefix}.per_layer_projection": hidden}, width),
                weights.norm(f"{prefix}.post_per_layer_input_norm", hidden, eps * 2),  # c = 2 ** -0.5
            )
            for prefix in (f"model.layers.{layer}" for layer in layers)
        ]

    def __call__(self, context: Context, embeddings: Tensor) -> list[Epilogue]:
        ops, width = self._ops, self._width
        # Both are [tokens, layers * width].
        looked_up = ops.embed(context, self._table, width**0.5, self._image_token)
        projected = self._projection(embeddings)

        def layer_input(layer: int) -> Tensor:
            own_projected, own_looked_up = (ops.slice_columns(x, layer * width, width) for x in (projected, looked_up))
            return ops.rms_norm(own_projected, self._norm, residual=own_looked_up)

        return [partial(self._add, layer, layer_input(layer)) for layer in range(len(self._layers))]

    def _add(self, layer: int, layer_input: Tensor, x: Tensor) -> Tensor:
        gate, projection, norm = self._layers[layer]
        gated = self._ops.apply_gate(layer_input, gate(x), "gelu_tanh")
        return self._ops.rms_norm(projection(gated), norm, residual=x)
