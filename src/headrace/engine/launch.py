"""Assembles an engine from launch arguments."""

import time
from functools import partial

from headrace.core.config import ServerArgs
from headrace.core.info import EngineInfo
from headrace.core.messages import GenerateReq
from headrace.core.sampling import StopMatcher
from headrace.core.step import StepRunner
from headrace.engine.handle import Deliver, EngineHandle
from headrace.engine.loop import EngineLoop
from headrace.engine.thread import ThreadEngine
from headrace.runner.load import load_runner
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.scheduler import Scheduler
from headrace.text.grammar.compiler import GrammarCompiler
from headrace.text.stops import TextStopMatcher
from headrace.text.tokenizer import Tokenizer, load_tokenizer


def launch_engine(args: ServerArgs, deliver: Deliver) -> EngineHandle:
    """Load the model, and deliver a first snapshot before returning."""
    return launch_in_thread(args, deliver)


def launch_in_thread(args: ServerArgs, deliver: Deliver) -> ThreadEngine:
    runner, info = load_runner(args)
    return ThreadEngine(info, partial(make_loop, args, info, runner), deliver)


def make_loop(args: ServerArgs, info: EngineInfo, runner: StepRunner, deliver: Deliver) -> EngineLoop:
    tokenizer = load_tokenizer(info.tokenizer_folder)
    config = SchedulerConfig(info.limits, args.weight_version, prefix_cache=not args.disable_radix_cache)
    scheduler = Scheduler(config, time.monotonic)
    eos_token_ids = [token for token in (*info.model.eos_token_ids, tokenizer.eos_token_id) if token is not None]
    grammars = GrammarCompiler(tokenizer, info.model.vocab_size, eos_token_ids)
    return EngineLoop(scheduler, runner, partial(_stop_matcher, tokenizer), grammars.compile, deliver, time.monotonic)


def _stop_matcher(tokenizer: Tokenizer, spec: GenerateReq) -> StopMatcher | None:
    return TextStopMatcher(tokenizer, spec.prompt, spec.stop) if spec.stop.strings or spec.stop.regexes else None
