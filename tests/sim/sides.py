"""Puts a scheduler on the fake network, as one half of a pair."""

from headrace.disaggregation.decode import Decode
from headrace.disaggregation.peer_messages import Ask, Refuse
from headrace.disaggregation.prefill import Prefill
from tests.sim.model import VOCAB

HOST = "prefill.test"


class PrefillSide:
    half = "prefill"

    def __init__(self, network, port, attempts=0, replicas=1):
        self.transport = None
        self.heard = set()  # the rooms that a decode worker has spoken of since it started
        self._network, self._port, self._attempts, self._replicas = network, port, attempts, replicas

    def make_plugin(self, runner, scheduler):
        self.transport = self._network.join(runner, scheduler.lists, (HOST, self._port))
        self.transport.on_message = self._hear
        self.heard = set()
        return Prefill(scheduler, self.transport, self._attempts, self._replicas)

    def _hear(self, message):
        if isinstance(message, Refuse) or (isinstance(message, Ask) and message.replicas in (None, self._replicas)):
            self.heard.add(message.room)


class DecodeSide:
    half = "decode"

    def __init__(self, network, after_prefill=False):
        self.transport = None
        self._network, self._after_prefill = network, after_prefill

    def make_plugin(self, runner, scheduler):
        self.transport = self._network.join(runner, scheduler.lists)
        return Decode(scheduler, self.transport, VOCAB, self._after_prefill)
