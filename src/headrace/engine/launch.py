"""Assembles an engine from launch arguments."""

import threading
import time
from collections.abc import Sequence
from functools import partial

from headrace.config.compatibility import check_compatibility
from headrace.config.model_args import ModelArgs
from headrace.core.info import EngineInfo
from headrace.core.messages import GenerateReq
from headrace.core.sampling import StopMatcher
from headrace.engine.control_tasks import ControlTaskRunner, start_in_thread
from headrace.engine.controls import ControlPlugin
from headrace.engine.handle import Deliver, EngineHandle
from headrace.engine.loop import EngineLoop
from headrace.engine.plugins import install_plugins
from headrace.engine.process import ProcessEngine
from headrace.engine.profiler import StepProfiler
from headrace.engine.thread import ThreadEngine
from headrace.features.diffusion.launch import build_dllm, dllm_algorithm_of
from headrace.features.disaggregation.launch import build_pd_connector
from headrace.features.documents.parking import Parking
from headrace.features.hicache.file_backend import FileBackend
from headrace.features.hicache.launch import build_hicache, open_file_backend
from headrace.features.hisparse.launch import build_hisparse, check_hisparse, hisparse_loader
from headrace.features.lora.slots import AdapterSlots
from headrace.features.speculative.launch import load_models, with_speculation
from headrace.features.weight_update.handler import WeightUpdates
from headrace.runner.device import resolve_device
from headrace.runner.distributed.launch_check import check_leader
from headrace.runner.limits import max_draft_tokens
from headrace.runner.load import ModelLoader, load_model
from headrace.runner.model import LoadedModel
from headrace.runner.requirements import check_before_download
from headrace.scheduler.chunk_rules import EncoderScheduling, WholeImages
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.long_rope import LongRopeSwitch
from headrace.scheduler.mask_jobs import MaskJobs
from headrace.scheduler.scheduler import Scheduler
from headrace.text.chat.markers import find_chat_markers
from headrace.text.chat.template import load_chat_template
from headrace.text.grammar.compiler import GrammarCompiler
from headrace.text.grammar.json_schema.checker import end_idle_children
from headrace.text.served import choose_tokenizer, collect_eos_token_ids
from headrace.text.stops import TextStopMatcher
from headrace.text.tokenizer import Tokenizer, load_tokenizer


def launch_engine(args: ModelArgs, deliver: Deliver) -> EngineHandle:
    """Loads the model and starts an engine, which delivers its first snapshot before this returns."""
    on_cuda = resolve_device(args) == "cuda"
    # Bad settings are refused before the weights are read.
    check_compatibility(args, on_cuda=on_cuda)
    check_leader(args)
    check_before_download(args, partial(_check_text, args))
    check_hisparse(args)
    dllm_algorithm_of(args)
    # These engines get a process of their own, because a thread would share one GIL with the front end.
    needs_process = args.dp_size > 1 or args.tp_size > 1 or on_cuda
    launch = ProcessEngine if needs_process else launch_in_thread
    return launch(args, deliver)


def _check_text(args: ModelArgs, tokenizer_path: str) -> None:
    load_tokenizer(tokenizer_path)
    load_chat_template(tokenizer_path, args.chat_template)


def launch_in_thread(args: ModelArgs, deliver: Deliver, load: ModelLoader = load_model) -> ThreadEngine:
    file_backend = open_file_backend(args)
    model, *drafts = load_models(args, load=hisparse_loader(args, load))
    return ThreadEngine(model.info, partial(make_loop, args, model, drafts=drafts, file_backend=file_backend), deliver)


def make_loop(
    args: ModelArgs,
    model: LoadedModel,
    deliver: Deliver,
    drafts: Sequence[LoadedModel] = (),
    file_backend: FileBackend | None = None,
) -> EngineLoop:
    """Builds the scheduler, its plugins and the control handlers around a loaded model, and returns their loop."""
    info = model.info
    tokenizer = choose_tokenizer(args, info)
    config = _scheduler_config(args, info, tokenizer)
    scheduler = Scheduler(config, time.monotonic)
    encoder_scheduling = EncoderScheduling(scheduler, model.has_encoded) if info.model.images else None
    parking = Parking(scheduler, model.has_encoded) if info.model.images else None
    hicache = build_hicache(args, model, file_backend, start_in_thread, scheduler)
    hisparse, diffusion = build_hisparse(model, start_in_thread, scheduler), build_dllm(args, info.model, scheduler)
    short_length = model.config.architecture.short_rope_length
    long_rope = LongRopeSwitch(scheduler, short_length) if short_length else None
    changed = threading.Event()
    install_plugins(
        scheduler,
        hisparse,
        diffusion,
        WholeImages() if info.model.images and info.model.images.bidirectional else None,
        encoder_scheduling,
        parking,
        build_pd_connector(args, model, scheduler),
        long_rope,
        hicache,
        MaskJobs(scheduler, changed.set),
    )
    grammars = GrammarCompiler(tokenizer, info.model.vocab_size, sorted(collect_eos_token_ids(info.model, tokenizer)))
    if not (info.model.embedding or args.skip_tokenizer_init):
        grammars.index_vocabulary()
    profiler = StepProfiler(model, time.monotonic)
    updates = WeightUpdates(args, model, scheduler, drafts)
    tasks = ControlTaskRunner([updates, AdapterSlots(model)], scheduler, changed.set, replicated=args.dp_size > 1)
    controls: list[ControlPlugin] = [profiler, tasks]
    # The order matters. `tasks.close` waits for the control tasks' threads, and one of those may be blocked on a
    # trainer until `updates.close` has run.
    closers = [updates.close, tasks.close, end_idle_children]
    stop_matchers = partial(_stop_matcher, tokenizer)
    runner = with_speculation(args, profiler, [model, *drafts])
    return EngineLoop(
        scheduler, runner, stop_matchers, grammars.compile, deliver, time.monotonic, controls, changed, closers
    )


def _scheduler_config(args: ModelArgs, info: EngineInfo, tokenizer: Tokenizer) -> SchedulerConfig:
    preempts = args.enable_priority_scheduling and not args.disable_priority_preemption
    whole_prompts = info.model.embedding is not None and info.model.embedding.whole_prompts
    return SchedulerConfig(
        info.limits,
        args.weight_version,
        prefix_cache=not (args.disable_radix_cache or whole_prompts),
        whole_prompts=whole_prompts,
        prefill_spans=args.enable_prefill_weight_versions,
        max_draft_tokens=max_draft_tokens(args),
        policy=args.schedule_policy,
        preemption_threshold=args.priority_scheduling_preemption_threshold if preempts else None,
        max_queued_requests=args.max_queued_requests,
        waiting_timeout=args.waiting_timeout,
        running_timeout=args.running_timeout,
        chat_markers=find_chat_markers(tokenizer, collect_eos_token_ids(info.model, tokenizer)),
    )


def _stop_matcher(tokenizer: Tokenizer, params: GenerateReq) -> StopMatcher | None:
    return (
        TextStopMatcher(tokenizer, params.prompt, params.stop) if params.stop.strings or params.stop.regexes else None
    )
