"""SGLang's other flags, grouped by how Headrace treats them. A flag of Headrace's own takes precedence."""

from typing import Final


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Accepted silently: Headrace always behaves this way.
ALWAYS_ON: Final = _names("""
    collect_tokens_histogram dllm_fdfo enable_cache_report enable_memory_saver enable_metrics
    enable_metrics_for_all_schedulers enable_mixed_chunk enable_multimodal enable_streaming_session skip_server_warmup
    sleep_on_idle
""")

# Accepted with a warning: they tune or trace SGLang's internals, or a feature that another flag would turn on.
IGNORED: Final = _names("""
    attention_backend bucket_e2e_request_latency bucket_inter_token_latency bucket_time_to_first_token cpu_offload_gb
    crash_dump_folder cuda_graph_backend_decode cuda_graph_backend_prefill cuda_graph_bs cuda_graph_max_bs_prefill
    decode_attention_backend decode_log_interval deepep_config deepep_mode detokenizer_worker_num
    disable_chunked_prefix_cache disable_cuda_graph_padding disable_custom_all_reduce disable_fast_image_processor
    disable_flashinfer disable_flashinfer_autotune disable_flashinfer_sampling disable_hybrid_swa_memory disable_mla
    disable_outlines_disk_cache disable_piecewise_cuda_graph disable_prefill_cuda_graph disable_shared_experts_fusion
    disable_tokenizer_batch_decode disaggregation_decode_polling_interval disaggregation_ib_device
    disaggregation_transfer_backend dist_timeout dsa_decode_backend dsa_prefill_backend
    enable_cudagraph_gc enable_dp_attention enable_dp_lm_head
    enable_dynamic_batch_tokenizer enable_dynamic_chunking enable_ep_moe enable_eplb enable_flashinfer_allreduce_fusion
    enable_flashinfer_mla enable_fused_qk_norm_rope enable_mscclpp enable_nan_detection enable_nccl_nvls
    enable_p2p_check enable_piecewise_cuda_graph enable_prefill_delayer enable_request_time_stats_logging
    enable_single_batch_overlap enable_strict_thinking enable_symm_mem enable_tokenizer_batch_encode
    enable_torch_compile enable_torch_symm_mem enable_two_batch_overlap enable_weights_cpu_backup ep_dispatch_algorithm
    ep_num_redundant_experts file_storage_path flashinfer_mla_disable_ragged fp4_gemm_backend fp8_gemm_backend
    gc_warning_threshold_secs generation_tokens_buckets gpu_id_step grammar_backend hicache_io_backend
    hicache_mem_layout hicache_storage_prefetch_policy hicache_write_policy
    load_balance_method log_level_http
    lora_backend lora_eviction_policy lora_target_modules mamba_full_memory_ratio mamba_scheduler_strategy
    max_device_loras max_mamba_cache_size max_prefill_tokens mm_attention_backend model_impl model_loader_extra_config
    moe_a2a_backend moe_dense_tp_size moe_runner_backend nccl_port no_dllm_fdfo
    nsa_decode_backend nsa_prefill_backend num_continuous_decode_steps
    num_reserved_decode_tokens numa_node page_size piecewise_cuda_graph_max_tokens
    pp_max_micro_batch_size prefill_attention_backend prefill_max_requests prompt_tokens_buckets radix_eviction_policy
    sampling_backend schedule_conservativeness scheduler_recv_interval show_time_cost soft_watchdog_timeout
    speculative_attention_mode speculative_eagle_topk speculative_num_steps tokenizer_backend
    tokenizer_mode tokenizer_worker_num torch_compile_max_bs triton_attention_num_kv_splits
    triton_attention_reduce_in_fp32 trust_remote_code uvicorn_access_log_exclude_prefixes warmups
    weight_loader_disable_mmap
""")

# Headrace's own flags that do not affect any output. An invalid value for one of them is ignored with a warning.
LENIENT: Final = _names("log_format log_requests log_requests_level log_requests_target otlp_traces_endpoint")

# Accepted with a specific warning, because Headrace offers part of what they ask for.
PARTLY_SUPPORTED: Final = {
    "enable_custom_logit_processor": "No client's code is run. DeepseekOCRNoRepeatNGramLogitProcessor is built in, "
    "and needs no flag.",
    "kv_events_config": "ZMQ publishing is not offered. Routers get KV events from gRPC's SubscribeKvEvents, "
    "which needs no flag.",
}

# Unsupported flags that are accepted only when they are off.
_OFF_ONLY = _names("""
    abort_on_priority_when_disabled completion_template constrained_json_disable_any_whitespace
    constrained_json_whitespace_pattern custom_weight_loader delete_ckpt_after_loading download_dir
    enable_double_sparsity enable_fp32_lm_head
    enable_http2 enable_lmcache enable_pdmux enable_return_hidden_states enable_return_routed_experts
    encoder_only export_metrics_to_file extra_metric_labels fastapi_root_path forward_hooks
    hf_chat_template_name model_checksum modelopt_quant quantization_param_path
    rl_on_policy_target ssl_ca_certs ssl_certfile ssl_keyfile ssl_keyfile_password tool_server torchao_config
""")

# These flags stop the launch, unless they are off or have one of the listed no-op values.
UNSUPPORTED: Final[dict[str, tuple[str, ...]]] = {
    **dict.fromkeys(_OFF_ONLY, ()),
    **dict.fromkeys(("attn_cp_size", "attn_dp_size", "ep_size", "pp_size"), ("1",)),
}

ALIASES: Final = {
    "expert_parallel_size": "ep_size",
    "max_loras_per_batch": "max_device_loras",
    "pipeline_parallel_size": "pp_size",
    "stream_output": "incremental_streaming_output",
}
