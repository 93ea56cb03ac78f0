"""A real engine over a tiny model, stepped by hand."""

from collections import defaultdict
from itertools import count
from types import SimpleNamespace

from safetensors.numpy import save_file

from headrace.backends.cpu import CpuBackend
from headrace.config.flags import build_args
from headrace.core.messages import GenerateReq, SubmitReq
from headrace.core.sampling import LogprobOptions, Sampler, StopRule
from headrace.core.weight_messages import UpdateFromFileReq
from headrace.engine.launch import make_loop
from headrace.features.hisparse.launch import hisparse_loader
from headrace.features.speculative.launch import load_models
from headrace.runner.load import load_model
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint

# With biases, so that vectors are fused too.
CONFIG = TINY_LLAMA | {"vocab_size": 320, "intermediate_size": 96, "attention_bias": True, "mlp_bias": True}
PROMPT = [(position * 7) % 300 for position in range(200)]
OLD, NEW = random_weights(CONFIG, 0), random_weights(CONFIG, 1)
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
KEY = "model.layers.1.self_attn.k_proj.weight"


class CheckpointStore:
    """Writes checkpoints and files of tensors, each under a new name."""

    def __init__(self, folder):
        self._paths = (folder / str(number) for number in count())

    def checkpoint(self, weights, shards=1, **config):
        return str(write_checkpoint(next(self._paths), CONFIG | config, weights, shards))

    def file(self, weights):
        save_file(weights, path := next(self._paths))
        return str(path)


class Engine:
    def __init__(self, store, weights=OLD, config=(), **flags):
        sizes = {"max_total_tokens": 1024, "max_running_requests": 4, "chunked_prefill_size": 128}
        path = flags.pop("model_path", None) or store.checkpoint(weights, **dict(config))
        args = build_args(model_path=path, skip_tokenizer_init=True, weight_version="old", **sizes | flags)
        self.store, self.args = store, args
        self.model, *self.drafts = load_models(args, CpuBackend(1), hisparse_loader(args, load_model))
        self.outputs, self.replies = defaultdict(list), {}
        self._serials = count()
        self.loop = make_loop(args, self.model, self.deliver, self.drafts)

    def start(self, kind, *args, **fields):
        self.loop.handle(kind(call := next(self._serials), *args, **fields))
        return call

    def reply(self, call):
        self.run_until(lambda: call in self.replies)
        return self.replies[call]

    def call(self, kind, *args, **fields):
        reply = self.reply(self.start(kind, *args, **fields))
        assert reply.success, reply.message
        return reply

    def refusal(self, kind, *args, **fields):
        reply = self.reply(self.start(kind, *args, **fields))
        assert not reply.success
        assert not reply.message.startswith("The call failed"), "it was not refused on purpose"
        return reply.message

    def send_tensors(self, weights, **fields):
        return self.call(UpdateFromFileReq, self.store.file(weights), **fields)

    def submit(self, prompt=PROMPT, new=6):
        serial, logprobs = next(self._serials), LogprobOptions(top=2)
        spec = GenerateReq(serial, f"r{serial}", prompt, Sampler(), StopRule(new), logprobs=logprobs, stream_interval=1)
        self.loop.handle(SubmitReq([spec]))
        return serial

    def tokens(self, serial):
        return [token for output in self.outputs[serial] for token in output.tokens]

    def finish(self, serial):
        outputs = self.outputs[serial]
        self.run_until(lambda: outputs and outputs[-1].finish_info)
        return SimpleNamespace(
            logprobs=[each for output in outputs for each in output.logprobs or ()],
            reason=outputs[-1].finish_info.reason,
            spans=[(span.version, span.start, span.end) for span in outputs[-1].finish_info.weight_spans],
            cached=outputs[-1].cached_tokens,
        )

    def logprobs(self, prompt=PROMPT, new=6):
        """The tokens of an answer with their logprobs, which are equal only if the weights are."""
        return self.finish(self.submit(prompt, new)).logprobs

    def run_until(self, condition):
        while True:
            self.loop.changed.clear()
            busy = self.loop.step()
            if condition():
                return
            assert busy or self.loop.changed.wait(60)

    def deliver(self, update):
        self.snapshot = update.snapshot
        self.replies |= {reply.call: reply for reply in update.replies}
        for output in update.outputs:
            self.outputs[output.serial].append(output)
