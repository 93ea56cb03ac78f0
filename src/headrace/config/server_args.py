"""Launch arguments. The command line, YAML files and `Engine(**kwargs)` are all read from this one table."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

ToolCallParser = Literal[
    "auto", "deepseekv3", "deepseekv31", "gpt-oss", "hermes", "llama3", "mistral", "pythonic", "qwen", "qwen25",
    "qwen3_coder",
]  # fmt: skip
ReasoningParser = Literal[
    "auto", "deepseek-r1", "deepseek-v3", "glm45", "gpt-oss", "interns1", "kimi", "kimi_k2", "mimo", "minimax",
    "mistral", "nemotron_3", "none", "qwen3", "qwen3-thinking", "step3", "step3p5",
]  # fmt: skip
Positive = Annotated[int, Meta(ge=1)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Size = Annotated[float, Meta(ge=0, le=1e6)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]


def _flag(group: str, description: str, *aliases: str, secret: bool = False, from_file: bool = False) -> Meta:
    extra = {"group": group, "aliases": aliases, "secret": secret, "from_file": from_file}
    return Meta(description=description, extra=extra)


class ServerArgs(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model_path: Annotated[str, _flag("Model", "a Hugging Face id, a folder or a GGUF file", "model")]
    tokenizer_path: Annotated[str | None, _flag("Model", "take the tokenizer from another id or folder")] = None
    served_model_name: Annotated[str | None, _flag("Model", "the name that clients see (the model path)")] = None
    revision: Annotated[str | None, _flag("Model", "a branch, tag or commit on the hub")] = None
    dtype: Annotated[
        Literal["auto", "half", "float16", "bfloat16", "float", "float32"], _flag("Model", "weight precision")
    ] = "auto"
    quantization: Annotated[Literal["int8", "int4"] | None, _flag("Model", "quantise the weights at load")] = None
    kv_cache_dtype: Annotated[Literal["auto", "int8"], _flag("Model", "KV precision; auto is 16 bits")] = "auto"
    load_format: Annotated[
        Literal["auto", "safetensors", "gguf", "dummy"], _flag("Model", "dummy serves random weights")
    ] = "auto"
    context_length: Annotated[Positive | None, _flag("Model", "longest prompt plus output (the model's)")] = None
    json_model_override_args: Annotated[dict[str, Any], _flag("Model", "JSON laid over config.json")] = {}
    is_embedding: Annotated[bool, _flag("Model", "serve a decoder's embeddings, in place of text")] = False

    weight_version: Annotated[str, _flag("RL", "the label that replies give these weights")] = "default"
    enable_prefill_weight_versions: Annotated[bool, _flag("RL", "report which weights read each prompt token")] = False
    skip_tokenizer_init: Annotated[bool, _flag("RL", "load no tokenizer: token ids go in and come out")] = False

    enable_lora: Annotated[bool, _flag("LoRA", "let a GPU load adapters later; a CPU always can")] = False
    lora_paths: Annotated[tuple[str, ...], _flag("LoRA", "adapters to load at launch, each PATH or NAME=PATH")] = ()
    max_lora_rank: Annotated[Positive | None, _flag("LoRA", "refuse adapters of a higher rank (256)")] = None
    max_loaded_loras: Annotated[Positive | None, _flag("LoRA", "most adapters loaded at once (256)")] = None

    speculative_algorithm: Annotated[
        Literal["NGRAM", "STANDALONE"] | None, _flag("Speculation", "draft from the request's text, or with a model")
    ] = None
    speculative_draft_model_path: Annotated[
        str | None, _flag("Speculation", "the model that drafts for STANDALONE", "speculative_draft_model")
    ] = None
    speculative_num_draft_tokens: Annotated[
        Positive | None, _flag("Speculation", "most tokens that a request verifies in one step")
    ] = None

    dllm_algorithm: Annotated[
        Literal["LowConfidence", "JointThreshold"] | None, _flag("Diffusion", "how a block is filled (LowConfidence)")
    ] = None
    dllm_algorithm_config: Annotated[
        dict[str, Any], _flag("Diffusion", "its settings, as JSON or a YAML file", from_file=True)
    ] = {}

    host: Annotated[str, _flag("Server", "address to listen on")] = "127.0.0.1"
    port: Annotated[Port, _flag("Server", "port to listen on")] = 30000
    api_key: Annotated[str | None, _flag("Server", "bearer key for inference routes", secret=True)] = None
    admin_api_key: Annotated[str | None, _flag("Server", "bearer key for admin routes", secret=True)] = None
    allowed_origins: Annotated[
        tuple[str, ...], _flag("Server", "origins of web pages that may call a server with no key (none)")
    ] = ()
    watchdog_timeout: Annotated[Seconds, _flag("Server", "seconds in one step that fail /health")] = 300

    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"], _flag("Logs and traces", "least severe level to log")
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"], _flag("Logs and traces", "json is one object a line", "log_requests_format")
    ] = "text"
    log_requests: Annotated[bool, _flag("Logs and traces", "log each request's arrival and end")] = False
    log_requests_level: Annotated[
        Annotated[int, Meta(ge=0, le=3)], _flag("Logs and traces", "0 counts, 1 parameters, 2 some text, 3 all text")
    ] = 1
    log_requests_target: Annotated[
        tuple[str, ...], _flag("Logs and traces", "stdout or folders for those records (the server's log)")
    ] = ()
    enable_trace: Annotated[bool, _flag("Logs and traces", "send OpenTelemetry traces; needs the otel extra")] = False
    otlp_traces_endpoint: Annotated[
        str | None, _flag("Logs and traces", "the collector, as HOST:PORT or a URL (localhost:4317)")
    ] = None

    grpc_mode: Annotated[bool, _flag("gRPC", "serve gRPC on --port, in place of HTTP")] = False
    grpc_port: Annotated[Port | None, _flag("gRPC", "serve gRPC on this port, beside HTTP")] = None
    grpc_http_sidecar_port: Annotated[
        Port | None, _flag("gRPC", "metrics and health under --grpc-mode (--port + 1)", "smg_http_sidecar_port")
    ] = None

    chat_template: Annotated[str | None, _flag("API", "a Jinja file to use in place of the model's")] = None
    tool_call_parser: Annotated[ToolCallParser, _flag("API", "how the model writes tool calls")] = "auto"
    reasoning_parser: Annotated[ReasoningParser, _flag("API", "how the model marks its thinking")] = "auto"
    allow_control_tokens_in_chat: Annotated[
        bool, _flag("API", "read control tokens in messages as tokens; a user can then forge turns")
    ] = False
    sampling_defaults: Annotated[Literal["model", "openai"], _flag("API", "whose defaults fill a chat request")] = (
        "model"
    )
    preferred_sampling_params: Annotated[dict[str, Any], _flag("API", "JSON that fills unset sampling fields")] = {}
    random_seed: Annotated[int | None, _flag("API", "seeds the requests that bring no seed")] = None
    stream_interval: Annotated[Positive, _flag("API", "tokens per streamed frame")] = 1
    incremental_streaming_output: Annotated[bool, _flag("API", "stream deltas from /generate")] = False
    allow_auto_truncate: Annotated[bool, _flag("API", "clip requests that exceed the context")] = False

    allowed_media_domains: Annotated[
        tuple[str, ...], _flag("Images", "the only hosts that image URLs may name, each HOST or HOST:PORT (none)")
    ] = ()
    max_image_bytes: Annotated[Positive, _flag("Images", "largest image file")] = 20 << 20
    max_image_pixels: Annotated[Positive, _flag("Images", "most pixels of an image, before resizing")] = 1 << 26
    limit_mm_data_per_request: Annotated[
        dict[str, Any], _flag("Images", "JSON whose `image` is the most in a prompt (16)")
    ] = {}
    mm_process_config: Annotated[
        dict[str, Any], _flag("Images", "JSON whose `image` is laid over preprocessor_config.json")
    ] = {}

    device: Annotated[Literal["auto", "cpu", "cuda"], _flag("Resources", "where the model runs")] = "auto"
    threads: Annotated[Positive | None, _flag("Resources", "compute threads (the usable cores)")] = None
    max_total_tokens: Annotated[Positive | None, _flag("Resources", "KV pool size (from free memory)")] = None
    swa_full_tokens_ratio: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None, _flag("Resources", "window layers' pool over that (from the window)")
    ] = None
    mem_fraction_static: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None, _flag("Resources", "share of free memory for weights and KV")
    ] = None
    host_memory: Annotated[
        Positive | None, _flag("Resources", "bytes of memory to size a CPU model for (what is free)")
    ] = None

    enable_hierarchical_cache: Annotated[bool, _flag("Tiered cache", "keep KV beyond the pool and a restart")] = False
    hicache_ratio: Annotated[Size | None, _flag("Tiered cache", "host memory over the pool (GPU: 2, CPU: 0)")] = None
    hicache_size: Annotated[Size, _flag("Tiered cache", "host memory in GB; 0 goes by the ratio")] = 0
    hicache_storage_backend: Annotated[Literal["file"], _flag("Tiered cache", "what lies behind that")] = "file"
    hicache_storage_dir: Annotated[str | None, _flag("Tiered cache", "the folder (~/.cache/headrace/kv)")] = None
    hicache_storage_size: Annotated[
        Annotated[int, Meta(ge=0, le=2**60)], _flag("Tiered cache", "most bytes in the folder; 0 uses none")
    ] = 10**10

    enable_hisparse: Annotated[bool, _flag("HiSparse", "keep a sparse model's KV in a host pool as it decodes")] = False
    hisparse_config: Annotated[
        dict[str, Any], _flag("HiSparse", "JSON with `device_buffer_size` (twice top-k), `host_to_device_ratio` (8)")
    ] = {}

    tp_size: Annotated[Positive, _flag("Parallel", "ranks that share each layer", "tensor_parallel_size")] = 1
    dp_size: Annotated[Positive, _flag("Parallel", "replicas behind the one port", "data_parallel_size")] = 1
    nnodes: Annotated[Positive, _flag("Parallel", "machines that the ranks are spread over")] = 1
    node_rank: Annotated[Annotated[int, Meta(ge=0)], _flag("Parallel", "this machine's number; 0 serves")] = 0
    dist_init_addr: Annotated[
        str | None, _flag("Parallel", "HOST:PORT on machine 0, where the ranks meet", "nccl_init_addr")
    ] = None

    disaggregation_mode: Annotated[
        Literal["null", "prefill", "decode"], _flag("Disaggregation", "do one half of each request")
    ] = "null"
    disaggregation_bootstrap_port: Annotated[Port, _flag("Disaggregation", "where a prefill worker hands out KV")] = (
        8998
    )
    disaggregation_decode_allocation_policy: Annotated[
        Literal["early", "prefill_complete"], _flag("Disaggregation", "when a decode worker sets KV aside")
    ] = "early"
    optimistic_prefill_attempts: Annotated[
        Annotated[int, Meta(ge=0)], _flag("Disaggregation", "times that a prompt may start before its peer is ready")
    ] = 0
    disaggregation_peers: Annotated[
        tuple[str, ...],
        _flag("Disaggregation", "the only hosts or networks that a decode worker connects to (private ones)"),
    ] = ()

    base_gpu_id: Annotated[Annotated[int, Meta(ge=0)], _flag("GPU", "which of the visible GPUs to use")] = 0
    cuda_graph_max_bs: Annotated[
        Positive | None, _flag("GPU", "most requests in a CUDA graph (512)", "cuda_graph_max_bs_decode")
    ] = None
    disable_cuda_graph: Annotated[bool, _flag("GPU", "decode without CUDA graphs", "disable_decode_cuda_graph")] = False
    disable_overlap_schedule: Annotated[bool, _flag("GPU", "plan a step only once the last has ended")] = False
    enable_deterministic_inference: Annotated[bool, _flag("GPU", "the same answer under any load, as on a CPU")] = False

    max_running_requests: Annotated[Positive | None, _flag("Scheduling", "most requests in a batch")] = None
    chunked_prefill_size: Annotated[
        int | None, _flag("Scheduling", "prompt tokens per step; -1 never splits a prompt")
    ] = None
    disable_radix_cache: Annotated[bool, _flag("Scheduling", "do not reuse KV between requests")] = False
    schedule_policy: Annotated[Literal["fcfs", "lpm", "lof"], _flag("Scheduling", "the queue's order")] = "fcfs"

    max_queued_requests: Annotated[
        Annotated[int, Meta(ge=0)] | None, _flag("Overload", "most requests that wait; more get 503 (no limit)")
    ] = None
    waiting_timeout: Annotated[Seconds | None, _flag("Overload", "seconds that a request may wait (no limit)")] = None
    running_timeout: Annotated[Seconds | None, _flag("Overload", "seconds that a request may run (no limit)")] = None
    max_request_memory: Annotated[
        Positive | None, _flag("Overload", "bytes for queued requests and unread replies (an eighth of free memory)")
    ] = None
    max_sessions: Annotated[Positive, _flag("Overload", "most sessions open at once")] = 4096

    enable_priority_scheduling: Annotated[bool, _flag("Priority", "serve requests by their priority")] = False
    schedule_low_priority_values_first: Annotated[bool, _flag("Priority", "lower values go first")] = False
    default_priority_value: Annotated[Int64 | None, _flag("Priority", "for requests with none (the worst)")] = None
    priority_scheduling_preemption_threshold: Annotated[
        Annotated[int, Meta(ge=0)], _flag("Priority", "a larger lead in priority preempts")
    ] = 10
    disable_priority_preemption: Annotated[bool, _flag("Priority", "never retract a request for a better one")] = False
