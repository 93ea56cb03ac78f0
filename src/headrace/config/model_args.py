"""The settings of one model: its engine and its input processing."""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from headrace.config.field_types import Int64, Port, Positive, Seconds, Size, flag
from headrace.config.server_args import ServerArgs

ToolCallParser = Literal[
    "auto", "apertus2509", "apriel", "beam", "cohere_command4", "deepseekv3", "deepseekv31", "deepseekv32",
    "deepseekv4", "deepseekv41", "dots", "ernie55", "flint", "functionary_v31", "functionary_v32", "gemma4",
    "gigachat3", "gigachat35", "gigachat4", "glm", "glm4", "glm45", "glm47", "gpt-oss", "granite",
    "granite_toolcall_parser", "hermes", "hunyuan", "inkling", "inkling2", "interns1", "iquest_q1", "k2_horizon",
    "kimi_k2", "kimi_k3", "lfm2", "ling3", "llama3", "mimo", "minicpm5", "minimax-m2", "minimax-m3", "mistral", "muse",
    "nanbeige", "nemotron", "poolside_v1", "pythonic", "qwen", "qwen25", "qwen3_coder", "qwen4", "response_template",
    "seed_oss", "solar_open", "spark25", "step3", "step3p5", "step5", "trinity", "xing4_0", "zyphra_xml",
]  # fmt: skip
ReasoningParser = Literal[
    "auto", "apertus2509", "apriel", "beam", "cohere_command4", "deepseek-r1", "deepseek-v3", "deepseek-v4",
    "deepseek-v41", "dots", "ernie55", "flint", "gemma4", "gigachat35", "gigachat4", "glm45", "gpt-oss",
    "granite_thinking_parser", "hunyuan", "inkling", "interns1", "iquest_q1", "k2_horizon", "kimi", "kimi_k2",
    "kimi_k3", "ling3", "mimo", "minimax", "minimax-append-think", "minimax-m3", "mistral", "muse", "nanbeige",
    "nemotron_3", "none", "poolside_v1", "qwen3", "qwen3-thinking", "qwen4", "response_template", "seed_oss",
    "solar_open", "step3", "step3p5", "step5", "xing4_0",
]  # fmt: skip


class ModelArgs(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    server: ServerArgs = ServerArgs()  # the server that this model runs in; every other field is a flag

    model_path: Annotated[str, flag("Model", "a Hugging Face id, a folder or a GGUF file", "model")]
    tokenizer_path: Annotated[str | None, flag("Model", "load the tokenizer from another id or folder")] = None
    served_model_name: Annotated[str | None, flag("Model", "the name that clients see (the model path)")] = None
    revision: Annotated[str | None, flag("Model", "a branch, tag or commit on the hub")] = None
    dtype: Annotated[
        Literal["auto", "half", "float16", "bfloat16", "float", "float32"], flag("Model", "weight precision")
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "int4", "fp8", "modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed"] | None,
        flag("Model", "int8 and int4 quantize the weights while loading; the others name a checkpoint's own format"),
    ] = None
    kv_cache_dtype: Annotated[Literal["auto", "int8"], flag("Model", "KV cache precision; auto is 16 bits")] = "auto"
    load_format: Annotated[
        Literal["auto", "safetensors", "gguf", "dummy"], flag("Model", "checkpoint format; dummy uses random weights")
    ] = "auto"
    context_length: Annotated[
        Positive | None, flag("Model", "maximum tokens of prompt plus output (the model's limit)")
    ] = None
    json_model_override_args: Annotated[dict[str, Any], flag("Model", "JSON that overrides fields of config.json")] = {}
    is_embedding: Annotated[bool, flag("Model", "serve embeddings from a decoder model, instead of text")] = False

    weight_version: Annotated[str, flag("RL", "the weight version that replies report")] = "default"
    enable_prefill_weight_versions: Annotated[
        bool, flag("RL", "report the weight version that prefilled each prompt token")
    ] = False
    skip_tokenizer_init: Annotated[bool, flag("RL", "load no tokenizer; requests and replies use token ids")] = False

    enable_lora: Annotated[
        bool, flag("LoRA", "allow loading adapters after launch on a GPU; always allowed on a CPU")
    ] = False
    lora_paths: Annotated[tuple[str, ...], flag("LoRA", "adapters to load at launch, each PATH or NAME=PATH")] = ()
    max_lora_rank: Annotated[Positive | None, flag("LoRA", "maximum rank of an adapter (256)")] = None
    max_loaded_loras: Annotated[Positive | None, flag("LoRA", "maximum adapters loaded at once (256)")] = None

    speculative_algorithm: Annotated[
        Literal["NGRAM", "STANDALONE"] | None,
        flag("Speculative decoding", "draft tokens from n-grams of the request, or with a draft model"),
    ] = None
    speculative_draft_model_path: Annotated[
        str | None, flag("Speculative decoding", "the draft model for STANDALONE", "speculative_draft_model")
    ] = None
    speculative_num_draft_tokens: Annotated[
        Positive | None, flag("Speculative decoding", "maximum tokens verified per request in one step (16)")
    ] = None

    dllm_algorithm: Annotated[
        Literal["LowConfidence", "JointThreshold"] | None,
        flag("Diffusion", "the algorithm that denoises a block (LowConfidence)"),
    ] = None
    dllm_algorithm_config: Annotated[
        dict[str, Any], flag("Diffusion", "the algorithm's settings, as JSON or a YAML file", from_file=True)
    ] = {}

    chat_template: Annotated[str | None, flag("API", "a Jinja file that replaces the model's chat template")] = None
    tool_call_parser: Annotated[ToolCallParser, flag("API", "the model's tool-call format")] = "auto"
    reasoning_parser: Annotated[ReasoningParser, flag("API", "the model's reasoning format")] = "auto"
    allow_control_tokens_in_chat: Annotated[
        bool, flag("API", "tokenize control tokens in messages as such, which lets a user forge turns")
    ] = False
    sampling_defaults: Annotated[
        Literal["model", "openai"], flag("API", "the source of a chat request's default sampling parameters")
    ] = "model"
    preferred_sampling_params: Annotated[
        dict[str, Any], flag("API", "JSON defaults for sampling parameters that a request omits")
    ] = {}
    random_seed: Annotated[int | None, flag("API", "seed for requests that have none")] = None
    stream_interval: Annotated[Positive, flag("API", "tokens per streamed chunk")] = 1
    incremental_streaming_output: Annotated[
        bool, flag("API", "stream deltas from /generate, not cumulative output")
    ] = False
    allow_auto_truncate: Annotated[bool, flag("API", "truncate requests that exceed the context length")] = False

    mmproj: Annotated[
        str | None, flag("Images", "the GGUF file of a GGUF model's vision encoder (found beside the model)")
    ] = None
    language_model_only: Annotated[bool, flag("Images", "load no vision encoder, and serve only text")] = False
    limit_mm_data_per_request: Annotated[
        dict[str, Any], flag("Images", "JSON whose `image` is the maximum number of images in a prompt (16)")
    ] = {}
    mm_process_config: Annotated[
        dict[str, Any], flag("Images", "JSON whose `image` overrides fields of preprocessor_config.json")
    ] = {}

    device: Annotated[Literal["auto", "cpu", "cuda"], flag("Resources", "where the model runs")] = "auto"
    threads: Annotated[Positive | None, flag("Resources", "compute threads (the usable cores)")] = None
    max_total_tokens: Annotated[Positive | None, flag("Resources", "KV cache size in tokens (from free memory)")] = None
    swa_full_tokens_ratio: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        flag("Resources", "ratio of sliding-window to full-attention KV cache tokens (from the window size)"),
    ] = None
    mem_fraction_static: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        flag("Resources", "fraction of free memory for the weights and the KV cache (GPU: all; CPU: a share)"),
    ] = None
    host_memory: Annotated[
        Positive | None, flag("Resources", "memory budget in bytes for a model on the CPU (free memory)")
    ] = None

    enable_hierarchical_cache: Annotated[
        bool, flag("HiCache", "keep KV in a host cache and on disk, past eviction and restarts")
    ] = False
    hicache_ratio: Annotated[
        Size | None, flag("HiCache", "ratio of host cache size to KV cache size (GPU: 2, CPU: 0)")
    ] = None
    hicache_size: Annotated[Size, flag("HiCache", "host cache size in GB; 0 uses --hicache-ratio")] = 0
    hicache_storage_backend: Annotated[
        Literal["file"], flag("HiCache", "the storage backend behind the host cache")
    ] = "file"
    hicache_storage_dir: Annotated[str | None, flag("HiCache", "the file backend's folder (~/.cache/headrace/kv)")] = (
        None
    )
    hicache_storage_size: Annotated[
        Annotated[int, Meta(ge=0, le=2**60)], flag("HiCache", "maximum bytes in the file backend; 0 disables it")
    ] = 10**10

    enable_hisparse: Annotated[
        bool, flag("HiSparse", "offload a sparse-attention model's KV cache to host memory during decode")
    ] = False
    hisparse_config: Annotated[
        dict[str, Any], flag("HiSparse", "JSON with `device_buffer_size` (twice top-k), `host_to_device_ratio` (8)")
    ] = {}

    tp_size: Annotated[Positive, flag("Parallel", "number of tensor-parallel ranks", "tensor_parallel_size")] = 1
    dp_size: Annotated[
        Positive, flag("Parallel", "number of data-parallel replicas behind one port", "data_parallel_size")
    ] = 1
    nnodes: Annotated[Positive, flag("Parallel", "number of nodes that the ranks run on")] = 1
    node_rank: Annotated[Annotated[int, Meta(ge=0)], flag("Parallel", "this node's rank; node 0 serves the API")] = 0
    dist_init_addr: Annotated[
        str | None, flag("Parallel", "HOST:PORT on node 0 for the ranks' rendezvous", "nccl_init_addr")
    ] = None

    disaggregation_mode: Annotated[
        Literal["null", "prefill", "decode"], flag("Disaggregation", "run as a prefill worker or a decode worker")
    ] = "null"
    disaggregation_bootstrap_port: Annotated[
        Port, flag("Disaggregation", "the prefill worker's port for KV transfers")
    ] = 8998
    disaggregation_decode_allocation_policy: Annotated[
        Literal["early", "prefill_complete"],
        flag("Disaggregation", "when a decode worker allocates a request's KV cache"),
    ] = "early"
    optimistic_prefill_attempts: Annotated[
        Annotated[int, Meta(ge=0)],
        flag("Disaggregation", "times that a prefill may start before its decode worker is ready"),
    ] = 0
    disaggregation_peers: Annotated[
        tuple[str, ...],
        flag("Disaggregation", "the only hosts or networks that a decode worker connects to (private ones)"),
    ] = ()

    base_gpu_id: Annotated[Annotated[int, Meta(ge=0)], flag("GPU", "which of the visible GPUs to use")] = 0
    cuda_graph_max_bs: Annotated[
        Positive | None, flag("GPU", "maximum batch size of a CUDA graph (512)", "cuda_graph_max_bs_decode")
    ] = None
    disable_cuda_graph: Annotated[bool, flag("GPU", "decode without CUDA graphs", "disable_decode_cuda_graph")] = False
    disable_overlap_schedule: Annotated[
        bool, flag("GPU", "schedule a step only after the previous one has finished")
    ] = False
    enable_deterministic_inference: Annotated[
        bool, flag("GPU", "use batch-invariant kernels, so output does not depend on load, as on a CPU")
    ] = False

    max_running_requests: Annotated[
        Positive | None, flag("Scheduling", "maximum requests in a batch (CPU: 64; GPU: 256)")
    ] = None
    chunked_prefill_size: Annotated[
        int | None,
        flag("Scheduling", "maximum prefill tokens per step; -1 disables chunking (CPU: 512; GPU: 2048 or 8192)"),
    ] = None
    disable_radix_cache: Annotated[bool, flag("Scheduling", "disable prefix caching")] = False
    schedule_policy: Annotated[Literal["fcfs", "lpm", "lof"], flag("Scheduling", "the order of the waiting queue")] = (
        "fcfs"
    )

    max_queued_requests: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        flag("Overload", "maximum waiting requests; further ones get 503 (no limit)"),
    ] = None
    waiting_timeout: Annotated[Seconds | None, flag("Overload", "seconds that a request may wait (no limit)")] = None
    running_timeout: Annotated[Seconds | None, flag("Overload", "seconds that a request may run (no limit)")] = None

    enable_priority_scheduling: Annotated[bool, flag("Priority", "serve requests by their priority")] = False
    schedule_low_priority_values_first: Annotated[bool, flag("Priority", "schedule lower priority values first")] = (
        False
    )
    default_priority_value: Annotated[
        Int64 | None, flag("Priority", "priority of requests that give none (the lowest)")
    ] = None
    priority_scheduling_preemption_threshold: Annotated[
        Annotated[int, Meta(ge=0)],
        flag("Priority", "a request preempts another if its priority is higher by more than this"),
    ] = 10
    disable_priority_preemption: Annotated[
        bool, flag("Priority", "never preempt a request for one of higher priority")
    ] = False

    def without_keys(self) -> Self:
        """Returns a copy without the server's API keys, for a child process that checks none."""
        return replace(self, server=replace(self.server, api_key=None, admin_api_key=None))
