"""The names and shapes of the tensors that each family's published checkpoints hold."""

_POST_NORMS = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
_NORMS = {
    "gemma2": _POST_NORMS,
    "gemma3_text": _POST_NORMS,
    "olmo2": ["post_attention", "post_feedforward"],
    "glm4": ["input", "post_attention", "post_self_attn", "post_mlp"],
}


def published_shapes(config):
    if config["model_type"] == "llada2_moe":
        return _llada2(config)
    config = config | {"model_type": config["model_type"].replace("sdar", "qwen3")}
    hidden = config["hidden_size"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    norms = _NORMS.get(config["model_type"], ["input", "post_attention"])
    attention = _latent_attention(config) if "kv_lora_rank" in config else _attention(config)
    for index in range(config["num_hidden_layers"]):
        layer = {f"{norm}_layernorm.weight": (hidden,) for norm in norms}
        layer |= _under("self_attn", attention) | _feed_forward(config, index)
        # The GGUF samples hold random weights that were generated in this order.
        shapes |= _under(f"model.layers.{index}", dict(sorted(layer.items(), key=lambda item: "_norm." in item[0])))
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def _llada2(config):
    hidden, head_dim, count = map(config.get, ("hidden_size", "head_dim", "num_experts"))
    query, kv = head_dim * config["num_attention_heads"], head_dim * config["num_key_value_heads"]
    attention = _linears(config["use_qkv_bias"], query_key_value=(query + 2 * kv, hidden))
    attention |= _linears(dense=(hidden, query))
    attention |= {f"{part}_layernorm.weight": (head_dim,) for part in ("query", "key") if config["use_qk_norm"]}
    deepseek = {"model_type": "deepseek_v3", "n_shared_experts": config["num_shared_experts"]}
    shapes = {"model.norm.weight": (hidden,)}
    shapes |= dict.fromkeys(("model.word_embeddings.weight", "lm_head.weight"), (config["vocab_size"], hidden))
    for index in range(config["num_hidden_layers"]):
        layer = {f"{norm}_layernorm.weight": (hidden,) for norm in ("input", "post_attention")}
        layer |= _under("attention", attention) | _feed_forward(config | deepseek, index)
        if layer.pop("mlp.gate.e_score_correction_bias", None):
            layer["mlp.gate.expert_bias"] = (count,)
        shapes |= _under(f"model.layers.{index}", layer)
    return shapes


def _under(parent, shapes):
    return {f"{parent}.{name}": shape for name, shape in shapes.items()}


def _linears(bias=False, **modules):
    shapes = {}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})
    return shapes


def _attention(config):
    hidden, family, bias = config["hidden_size"], config["model_type"], config.get("attention_bias")
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    query, kv = head_dim * config["num_attention_heads"], head_dim * config["num_key_value_heads"]
    if family == "phi3":
        return _linears(qkv_proj=(query + 2 * kv, hidden), o_proj=(hidden, query))
    shapes = _linears(bias or family == "qwen2", q_proj=(query, hidden), k_proj=(kv, hidden), v_proj=(kv, hidden))
    shapes |= _linears(bias and not family.startswith("glm"), o_proj=(hidden, query))
    if family in ("qwen3", "qwen3_moe", "gemma3_text") or (family == "glm4_moe" and config.get("use_qk_norm")):
        shapes |= {"q_norm.weight": (head_dim,), "k_norm.weight": (head_dim,)}
    if family == "olmo2":
        shapes |= {"q_norm.weight": (query,), "k_norm.weight": (kv,)}
    return shapes | ({"sinks": (config["num_attention_heads"],)} if family == "gpt_oss" else {})


def _latent_attention(config):
    hidden, heads, kv_rank, q_rank = map(
        config.get, ("hidden_size", "num_attention_heads", "kv_lora_rank", "q_lora_rank")
    )
    nope_dim, rope_dim, v_dim = map(config.get, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    shapes = {"kv_a_layernorm.weight": (kv_rank,)} | _linears(
        kv_a_proj_with_mqa=(kv_rank + rope_dim, hidden),
        kv_b_proj=(heads * (nope_dim + v_dim), kv_rank),
        o_proj=(hidden, heads * v_dim),
    )
    if q_rank is None:
        return shapes | _linears(q_proj=(heads * (nope_dim + rope_dim), hidden))
    shapes["q_a_layernorm.weight"] = (q_rank,)
    if "index_topk" in config:
        count, size = config["index_n_heads"], config["index_head_dim"]
        indexer = _linears(wq_b=(count * size, q_rank), wk=(size, hidden), weights_proj=(count, hidden))
        shapes |= _under("indexer", indexer | {"k_norm.weight": (size,), "k_norm.bias": (size,)})
    return shapes | _linears(q_a_proj=(q_rank, hidden), q_b_proj=(heads * (nope_dim + rope_dim), q_rank))


def _feed_forward(config, layer):
    hidden, intermediate, moe_intermediate = map(
        config.get, ("hidden_size", "intermediate_size", "moe_intermediate_size")
    )
    count = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts")

    def mlp(size):
        return _linears(
            config.get("mlp_bias"), gate_proj=(size, hidden), up_proj=(size, hidden), down_proj=(hidden, size)
        )

    def experts(each):
        shapes = _linears(gate=(count, hidden))
        for expert in range(count):
            shapes |= _under(f"experts.{expert}", each)
        return shapes

    match config["model_type"]:
        case "phi3" | "glm" | "glm4":
            return _under("mlp", _linears(gate_up_proj=(2 * intermediate, hidden), down_proj=(hidden, intermediate)))
        case "mixtral":
            return _under(
                "block_sparse_moe",
                experts(_linears(w1=(intermediate, hidden), w2=(hidden, intermediate), w3=(intermediate, hidden))),
            )
        case "qwen3_moe" if layer not in config.get("mlp_only_layers", ()):
            return _under(
                "mlp",
                mlp(intermediate)
                if (layer + 1) % config.get("decoder_sparse_step", 1)
                else experts(mlp(moe_intermediate)),
            )
        case "deepseek_v3" | "deepseek_v32" | "glm4_moe" if layer >= config["first_k_dense_replace"]:
            shared = _under("shared_experts", mlp(moe_intermediate * config["n_shared_experts"]))
            return _under("mlp", experts(mlp(moe_intermediate)) | shared | {"gate.e_score_correction_bias": (count,)})
        case "granitemoe":
            stacks = {"input_linear": (count, 2 * intermediate, hidden), "output_linear": (count, hidden, intermediate)}
            return _under("block_sparse_moe", _linears(**stacks, **{"router.layer": (count, hidden)}))
        case "gpt_oss":
            stacks = {"gate_up_proj": (count, hidden, 2 * intermediate), "down_proj": (count, intermediate, hidden)}
            stacks |= {f"{name}_bias": (count, shape[2]) for name, shape in stacks.items()}
            return _under("mlp", _linears(True, router=(count, hidden)) | _under("experts", stacks))
    return _under("mlp", mlp(intermediate))
