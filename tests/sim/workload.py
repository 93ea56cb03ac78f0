"""Seeded configurations and requests."""

from itertools import count

from msgspec import structs

from headrace.core.cache_group import CacheKind, PoolSpec
from headrace.core.constraint import Grammar
from headrace.core.info import Limits
from headrace.core.messages import ChainLink, GenerateReq
from headrace.core.multimodal import MultiModalItem
from headrace.core.sampling import LogprobOptions, NgramBan, Sampler, StopRule
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.fairness import TURN_SAMPLES
from tests.sim.model import EOS, VOCAB

PINS = ("pin-a", "pin-b", "pin-c")
LARGE_SHAPES = ((1, 12), (1, 30), (1, TURN_SAMPLES + 6), (2, 40), (3, 9), (12, 2), (20, 1))  # prompts and samples


def random_config(rng):
    limits = Limits(
        context_length=rng.choice([40, 64, 100]),
        pools=(PoolSpec(PAGE_TOKENS * rng.choice([2, 3, 5, 8, 14, 32])),),
        max_running_requests=rng.choice([1, 2, 3, 8, 16]),
        chunked_prefill_size=rng.choice([5, 16, 17, 32, 128]),
    )
    return SchedulerConfig(
        limits,
        prefix_cache=rng.random() < 0.8,
        prefill_spans=rng.random() < 0.5,
        max_draft_tokens=rng.choice([1, 4, 20]) if rng.random() < 0.3 else 0,
        policy=rng.choice(["fcfs", "lpm", "lof"]),
        preemption_threshold=rng.choice([None, 0, 10]),
        max_queued_requests=rng.choice([None, None, 0, 4]),
        waiting_timeout=rng.choice([None, None, 20.0]),
        running_timeout=rng.choice([None, None, 20.0]),
    )


def with_many_batch_slots(rng, config):
    """Returns `config` with enough batch slots for one call to exceed its share. KV may still run out first."""
    batch_slots, pages = rng.choice([9, 12, 16, 24]), rng.choice([14, 32, 64, 96])
    limits = structs.replace(config.limits, max_running_requests=batch_slots, pools=(PoolSpec(PAGE_TOKENS * pages),))
    queue = rng.choice([None, None, None, 30])
    return structs.replace(
        config, limits=limits, max_queued_requests=queue, max_draft_tokens=min(config.max_draft_tokens, 4)
    )


def with_groups(rng, config, windows, answer_window):
    """Returns `config` with one more cache group for each of `windows`, where 0 is full attention.

    The smallest sliding-window pool chosen just serves one request.
    """
    tokens = config.limits.max_total_tokens
    pools = [PoolSpec(tokens, CacheKind.ANSWER_WINDOW, answer_window) if answer_window else PoolSpec(tokens)]
    for window in windows:
        pages = pages_for(window - 1) + rng.choice([1, 2, 3, 6, 12])
        pools.append(PoolSpec(PAGE_TOKENS * pages, CacheKind.SLIDING_WINDOW, window) if window else PoolSpec(tokens))
    return structs.replace(config, limits=structs.replace(config.limits, pools=tuple(pools)))


class Workload:
    def __init__(self, rng, limits):
        self._rng = rng
        self._limits = limits  # of every worker
        self._longest = min(each.max_tokens_with(each.context_length) for each in limits)
        self._priorities = rng.choice([[0], [0, 5, 11, 30]])
        self._adapters = rng.choice([[0], [0], [0, 1, 2]])
        self._stems = [self._tokens(self._longest) for _ in range(3)]
        self._serials = count()

    def remember(self, tokens):
        """Later prompts continue earlier answers, as chats do."""
        self._stems[self._rng.randrange(len(self._stems))] = tokens

    def call(self):
        """The requests of one call: usually one, sometimes several samples of one prompt."""
        rng = self._rng
        # Lengths cluster at page boundaries and at the very end of the pool, where off-by-ones live.
        length = rng.choice([rng.randint(1, 20), rng.randint(1, self._longest), 16, 17, 32, self._longest - 1])
        prompt = rng.choice(self._stems)[: rng.randint(0, length) if rng.random() < 0.5 else length]
        prompt = prompt + self._tokens(length - len(prompt))
        room = min(each.max_tokens_with(length) for each in self._limits) - length
        new = min(room, rng.choice([0, 1, 2, 3, 6, 12, 20, room]))
        samples = rng.choice([1, 1, 1, 1, 3])
        serials = [next(self._serials) for _ in range(samples)]
        name = f"r{serials[0]}"
        if samples == 1:
            return [self._request(serials[0], name, (), prompt, new)]
        return [self._request(serial, f"{name}_{i}", (name,), prompt, new) for i, serial in enumerate(serials)]

    def large_call(self, shapes=LARGE_SHAPES):
        """Returns a call with enough samples or prompts for several turns. They share a priority, as in a real call."""
        rng, specs = self._rng, []
        prompts, samples = rng.choice(shapes)
        priority, name = rng.choice(self._priorities), f"r{next(self._serials)}"
        label = str(priority) if len(self._priorities) > 1 else ""
        for index in range(prompts):
            prompt = self._tokens(rng.choice([1, 3, 8, 17]))
            room = min(each.max_tokens_with(len(prompt)) for each in self._limits) - len(prompt)
            new, parents = min(room, rng.choice([3, 20, 30])), (name, f"{name}_{index}")
            for sample_index in range(samples):
                spec = self._request(next(self._serials), f"{parents[1]}_{sample_index}", parents, prompt, new)
                sampler = structs.replace(spec.sampler, sample_index=sample_index)
                specs.append(structs.replace(spec, sampler=sampler, priority=priority, priority_label=label))
        return specs

    def chain(self):
        """Returns the links of one chain. Each has an image whose pseudo-token equals the token in its place."""
        specs = [self.call()[0] for _ in range(self._rng.randint(2, 5))]
        name, budget = f"r{specs[0].serial}", self._rng.choice([0, 1, 4, 12, 30, 1000, 1000])
        return [
            structs.replace(
                spec,
                rid=f"{name}_{index}",
                parents=(name, f"chain-{name}"),
                mm_items=(MultiModalItem(spec.prompt[0], 0, 1, 1, 1, b""),),
                link=ChainLink(f"chain-{name}", index, budget),
            )
            for index, spec in enumerate(specs)
        ]

    def _request(self, serial, rid, parents, prompt, new):
        rng = self._rng
        priority, adapter = rng.choice(self._priorities), rng.choice(self._adapters)
        ban = None if serial % 11 else NgramBan(1 + serial % 2, 40, frozenset({5}), VOCAB)
        return GenerateReq(
            serial,
            rid,
            prompt,
            Sampler(seed=serial, presence_penalty=rng.choice([0.0, 0.0, 1.0]), ngram_ban=ban),
            StopRule(
                max_new_tokens=new,
                min_new_tokens=rng.choice([0, 0, min(new, 4)]),
                token_ids=rng.choice([frozenset(), frozenset({EOS}), frozenset({EOS, 3, 4})]),
                strings=rng.choice([(), (), ("stop",)]),
            ),
            parents=parents,
            logprobs=rng.choice([None, None, LogprobOptions(), LogprobOptions(0, (), rng.randrange(len(prompt)))]),
            stream_interval=rng.choice([None, 1, 3]),
            cache_namespace=rng.choice([(), (), (), ("salt",)]) + ("+",) * adapter,
            grammar=_random_grammar(rng) if rng.random() < 0.2 else None,
            priority=priority,
            priority_label=str(priority) if len(self._priorities) > 1 else "",
            pin=rng.choice(PINS) if rng.random() < 0.15 else None,
            withhold=rng.random() < 0.15,
            adapter=adapter,
        )

    def _tokens(self, length):
        return self._rng.choices(range(VOCAB), k=length)


def _random_grammar(rng):
    """Returns a grammar in the notation of `FakeConstraint`."""
    length = rng.randint(0, 6)
    return Grammar("regex", str(length) + rng.choice(["", "?", "!?" if length % 2 else "!"]))
