"""A fake diffusion model, and the answer that it gives a request run alone."""

import math
from collections import defaultdict

from msgspec import structs

from headrace.core.info import DiffusionInfo
from headrace.core.messages import Aborted, ReachedLength, Stopped
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import PAGE_TOKENS
from headrace.features.diffusion.algorithms import JointThreshold, LowConfidence
from headrace.features.diffusion.strategy import Diffusion
from headrace.runner.diffusion import with_diffusion_blocks
from tests.sim.checker import Checker
from tests.sim.model import BAD_LOGITS, POISON, kv_value, page_weight, salt_of, sample_token, score, stop_matcher_for
from tests.sim.runner import FakeRunner, Origin
from tests.sim.workload import Workload

MASK = 7  # also occurs in prompts


def block_values(tokens, start, digest, weights, adapter, salt):
    """Returns a block's fake KV values. Each depends on the whole block, and on everything before it."""
    seen = hash((digest, *tokens))
    return [kv_value(token, at, seen, weights[at], adapter, salt) for at, token in enumerate(tokens, start)]


def weighed(values, start):
    return sum(page_weight(at) * value for at, value in enumerate(values, start))


def sample_at(digest, position, sampler, before, banned):
    logits = hash((digest, position))
    return score(logits, sample_token(logits, sampler, before, banned, None))


class BlockRunner(FakeRunner):
    def __init__(self, limits, *rest):
        super().__init__(limits, *rest)
        self.denoising_steps = defaultdict(list)  # by serial and block: the weights of each position, and the version
        self.algorithm = None
        self._block = limits.block
        self._allocations = {}  # by serial and block

    def run(self, scheduled_req, pages, index, result, version, spec):
        weights, end = self._contexts[scheduled_req.allocation].weights, scheduled_req.start + len(scheduled_req.tokens)
        assert scheduled_req.start % self._block == 0 and scheduled_req.sampler is None
        assert scheduled_req.denoising or end % self._block == 0, "a chunk ends inside a block"
        del weights[scheduled_req.start :]
        weights += [self.weights] * (end - len(weights))
        digest = self._read(pages, scheduled_req.start)
        for start in range(scheduled_req.start, end, self._block):
            tokens = scheduled_req.tokens[start - scheduled_req.start :][: self._block]
            values = block_values(tokens, start, digest, weights, scheduled_req.adapter, salt_of(spec))
            for at, value in enumerate(values, start):
                self._kv[pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] = value
            digest += weighed(values, start)
        result.tokens.append([])
        if not (scheduled_req.denoising and scheduled_req.denoising.masked_positions):
            return
        if spec.prompt[-1] == POISON:
            result.errors[index] = BAD_LOGITS
            return
        if self._allocations.get((spec.serial, start)) != scheduled_req.allocation:
            self._allocations[spec.serial, start], self.denoising_steps[spec.serial, start] = (
                scheduled_req.allocation,
                [],
            )
        self.denoising_steps[spec.serial, start].append((list(weights), version))
        result.logprobs[index] = [
            sample_at(digest, scheduled_req.start + each.index, spec.sampler, each.edits.history, each.edits.banned)
            for each in scheduled_req.denoising.masked_positions
        ]


class ReferenceDiffusionAnswer:
    """The expected answer, from a loop with no pages, batches or cache.

    `denoising_steps` only says which weights each step had.
    """

    def __init__(self, spec, limits, algorithm, denoising_steps):
        self.tokens, self.logprobs, self.prompt_logprobs, self.versions = [], [], [], []
        self._spec, self._limits, self._algorithm, self._denoising_steps = spec, limits, algorithm, denoising_steps
        self._digests = {}
        self.reason = self._generate(spec)

    def _generate(self, spec):
        stop, matcher = spec.stop, stop_matcher_for(spec)
        if stop.max_new_tokens and spec.prompt[-1] == POISON:
            return Aborted(BAD_LOGITS, 500)
        while len(self.tokens) < stop.max_new_tokens:
            for scored, version in self._denoise_block(spec.prompt + self.tokens)[
                : stop.max_new_tokens - len(self.tokens)
            ]:
                self.tokens.append(scored.token)
                self.logprobs.append(scored)
                self.versions.append(version)
                if scored.token in stop.token_ids:
                    return Stopped(scored.token)
                if matcher and (match := matcher.feed(scored.token)) and len(self.tokens) >= stop.min_new_tokens:
                    return Stopped(match)
        return ReachedLength(stop.max_new_tokens)

    def _denoise_block(self, known):
        spec, algorithm, size = self._spec, self._algorithm, self._limits.block
        start = len(known) // size * size
        free = range(len(known), min(start + size, self._limits.max_request_tokens))
        text, written, denoising_steps = known + [MASK] * len(free), {}, iter(self._denoising_steps[spec.serial, start])
        is_joint = isinstance(algorithm, JointThreshold)
        edits_left = algorithm.max_post_edit_steps if is_joint else 0
        while (masked := [at for at in free if at not in written]) or edits_left:
            edits_left -= not masked
            weights, version = next(
                denoising_steps, ([0] * len(text), None)
            )  # any will do once a request was cut short
            digest, sampled = self._digest(text, weights), {}
            for at in free if is_joint else masked:
                is_early = at < len(spec.prompt) + spec.stop.min_new_tokens
                before = [text[at - 1]] if is_joint and algorithm.penalty_lambda and at > start else []
                sampled[at] = sample_at(
                    digest, at, spec.sampler, before, {MASK, *(spec.stop.token_ids if is_early else ())}
                )
            kept = [at for at in masked if math.exp(sampled[at].logprob) > algorithm.threshold]
            kept = kept or sorted(masked, key=lambda at: -sampled[at].logprob)[:1]
            if is_joint:
                changed = [at for at in written if sampled[at].token != text[at]]
                kept += [at for at in changed if math.exp(sampled[at].logprob) > algorithm.edit_threshold]
            if not kept:
                break
            for at in kept:
                text[at], written[at] = sampled[at].token, (sampled[at], version)
        return [written[at] for at in free]

    def _digest(self, text, weights):
        if not text:
            return 0
        start = (len(text) - 1) // self._limits.block * self._limits.block
        if (key := (start, *weights[:start])) not in self._digests:
            self._digests[key] = self._digest(text[:start], weights)
        before, spec = self._digests[key], self._spec
        return before + weighed(block_values(text[start:], start, before, weights, spec.adapter, salt_of(spec)), start)


class BlockChecker(Checker):
    def _reference(self, spec):
        runner = self._runner
        expected = ReferenceDiffusionAnswer(spec, self._limits, runner.algorithm, runner.denoising_steps)
        for position, version in enumerate(expected.versions, len(spec.prompt)):
            runner.origins[spec.serial, position] = Origin(version, None)
        return expected


class DiffusionSide:
    """Installs the diffusion plugin. Passed as the `side` of a `Worker` or a `Rig`."""

    role = None

    def __init__(self, algorithm):
        self._algorithm = algorithm

    def make_plugin(self, runner, scheduler):
        runner.algorithm = self._algorithm
        return Diffusion(scheduler, self._algorithm, MASK)


def fakes_for(limits):
    return (BlockRunner, BlockChecker) if limits.block else (FakeRunner, Checker)


def random_algorithm(rng):
    threshold = rng.choice([0.0, 0.01, 0.2, 0.95])
    if rng.random() < 0.5:
        return LowConfidence(threshold=threshold)
    edits = {"edit_threshold": rng.choice([0.0, 0.3, 0.9]), "max_post_edit_steps": rng.choice([0, 1, 3])}
    return JointThreshold(threshold=threshold, penalty_lambda=rng.choice([0.0, 1.0]), **edits)


def in_blocks(config, size):
    limits = with_diffusion_blocks(config.limits, DiffusionInfo(size, MASK))
    return structs.replace(config, limits=limits, prefill_spans=False, max_draft_tokens=0)


class BlockWorkload(Workload):
    def call(self):
        """Often makes prompts diverge between the two pages of a long block."""
        if self._rng.random() < 0.2:
            common = self._rng.choice(self._stems)[: self._rng.randrange(PAGE_TOKENS, 2 * PAGE_TOKENS)]
            self.remember(common + self._tokens(self._longest))
        return super().call()

    def _request(self, *arguments):
        """Leaves out the options that the service refuses for a diffusion model."""
        spec = super()._request(*arguments)
        logprobs = spec.logprobs and LogprobOptions()
        return structs.replace(spec, sampler=Sampler(seed=spec.serial), grammar=None, logprobs=logprobs)
