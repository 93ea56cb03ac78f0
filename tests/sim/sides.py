"""Puts a scheduler on the fake network, as a prefill worker or a decode worker."""

from headrace.features.disaggregation.decode import DecodeConnector
from headrace.features.disaggregation.peer_messages import WeightsId
from headrace.features.disaggregation.prefill import PrefillConnector
from tests.sim.model import VOCAB

HOST = "prefill.test"


def weights_id(launched="weights", present=None):
    present = present or launched
    return WeightsId(launched.encode(), present.encode(), launched, present)


class FakeWeights:
    def __init__(self):
        self.id = weights_id()
        self.adapters = {}  # digests by slot

    def adapter(self, slot):
        return self.adapters.get(slot, b"")


class PrefillSide:
    role = "prefill"

    def __init__(self, network, port, attempts=0, replicas=1):
        self.transport, self.weights = None, FakeWeights()
        self._network, self._port, self._attempts, self._replicas = network, port, attempts, replicas

    def make_plugin(self, runner, scheduler):
        self.transport = self._network.join(runner, scheduler, (HOST, self._port))
        return PrefillConnector(scheduler, self.transport, self.weights, self._attempts, self._replicas)


class DecodeSide:
    role = "decode"

    def __init__(self, network, after_prefill=False):
        self.transport, self.weights = None, FakeWeights()
        self._network, self._after_prefill = network, after_prefill

    def make_plugin(self, runner, scheduler):
        self.transport = self._network.join(runner, scheduler)
        return DecodeConnector(scheduler, self.transport, self.weights, VOCAB, self._after_prefill)
