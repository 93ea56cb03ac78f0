"""Chains of requests: a client that sends their links at any time, and a record of what each link is due."""

from msgspec import structs

from headrace.core.list_kind import ListKind
from headrace.core.messages import BUDGET_SPENT, Aborted


class Chains:
    """Sends each link long before its turn, just after it, or when its chain has already failed."""

    def __init__(self, checker, submit, close):
        self._live, self._submit, self._close = checker.live, submit, close
        self._unsent = {}

    def __len__(self):
        return len(self._unsent)

    def start(self, specs):
        self._unsent[specs[0].link.chain] = specs[1:]
        self._submit(specs[:1])

    def go_on(self, rng):
        for chain, specs in list(self._unsent.items()):
            if specs:
                if rng.random() < 0.4:
                    self._submit([specs.pop(0)])
            elif not any(chain in reply.spec.parents for reply in self._live.values()):
                del self._unsent[chain]
                self._close(chain)


class _Account:
    def __init__(self, budget):
        self.left, self.turn, self.failure, self.live = budget, 0, None, {}


class Accounts:
    def __init__(self, clock):
        self._clock = clock
        self._accounts = {}
        self._open = {}  # the accounts that have a live link

    def enter(self, reply):
        if link := reply.spec.link:
            account = self._open[link.chain] = self._accounts.setdefault(link.chain, _Account(link.budget))
            account.live[link.index] = reply
            self._give_turn(account)

    def leave(self, reply):
        if not (link := reply.spec.link):
            return
        account, reason = self._accounts[link.chain], reply.finish_info.reason
        del account.live[link.index]
        if not account.live:
            del self._open[link.chain]
        assert link.index == account.turn or not reply.tokens, f"{reply.spec.rid} ran out of turn"
        account.left -= len(reply.tokens)
        if isinstance(reason, Aborted):
            reply.follows_its_chain = reason == account.failure
            account.failure = account.failure or reason
        elif account.left > 0:
            account.turn += 1
            self._give_turn(account)
        else:
            account.failure = account.failure or BUDGET_SPENT

    def check(self):
        for account in self._open.values():
            for index, reply in account.live.items():
                is_held = reply.was_in in (ListKind.PARKED, ListKind.GRAMMAR)
                assert is_held or index == account.turn, f"{reply.spec.rid} runs out of turn"

    def check_before_a_step(self):
        for chain, account in self._open.items():
            assert not account.failure, f"{list(account.live)} outlived its chain {chain}"
            reply = account.live.get(account.turn)
            assert not (reply and reply.was_in is ListKind.PARKED), f"{reply.spec.rid} is parked in its own turn"

    def _give_turn(self, account):
        """Starts the next link's turn. It is then checked as if it had asked for no more tokens than are left."""
        if (reply := account.live.get(account.turn)) and not reply.turn_came_at:
            stop = reply.spec.stop
            max_tokens, min_tokens = min(stop.max_new_tokens, account.left), min(stop.min_new_tokens, account.left)
            stop = structs.replace(stop, max_new_tokens=max_tokens, min_new_tokens=min_tokens)
            reply.spec, reply.turn_came_at = structs.replace(reply.spec, stop=stop), self._clock()
