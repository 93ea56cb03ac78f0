"""A prefill rig and a decode rig on the simulator's network, stepped by hand."""

from itertools import count

from headrace.core.messages import Bootstrap
from tests.sim.network import Network
from tests.sim.sides import HOST, DecodeSide, PrefillSide
from tests.support.rig import Rig, generate_req

PORT = 9000


class Pair:
    """`config` is for both rigs, and `prefill` and `decode` each override it for one."""

    def __init__(self, attempts=0, after_prefill=False, prefill=None, decode=None, **config):
        self.network = Network()
        self.prefill_side = PrefillSide(self.network, PORT, attempts)
        self.decode_side = DecodeSide(self.network, after_prefill)
        self._prefill_config = config | (prefill or {})
        self._serials = count(1000)  # apart from those that a rig gives out
        self.decode = Rig(side=self.decode_side, **config | (decode or {}))
        self.start_prefill()

    def start_prefill(self):
        self.prefill = Rig(side=self.prefill_side, **self._prefill_config)
        self.prefill.runner.origins = self.decode.runner.origins

    def spec(self, prompt, new=4, room=None, **fields):
        serial = next(self._serials)
        bootstrap = Bootstrap(HOST, PORT, serial if room is None else room)
        return generate_req(serial, prompt, new, **{"bootstrap": bootstrap} | fields)

    def to_prefill(self, spec):
        return self.prefill.submit_specs([spec])[0]

    def to_decode(self, spec):
        return self.decode.submit_specs([spec])[0]

    def submit(self, prompt, new=4, **fields):
        spec = self.spec(prompt, new, **fields)
        return self.to_prefill(spec), self.to_decode(spec)

    def relabel(self, version):
        self.prefill.relabel(version)
        self.decode.relabel(version)

    def change_weights(self, version):
        self.prefill.change_weights(version)
        self.decode.change_weights(version)

    def talk(self):
        """Delivers everything on the network, without a step on either worker."""
        while not self.network.is_quiet:
            self.network.tick()

    def until(self, reply, kind):
        for move in [self.network.tick, self.decode.step, self.prefill.step] * 200:
            if reply.was_in is kind:
                return
            move()
        raise AssertionError(f"{reply.spec.rid} never reached {kind}")

    def run(self):
        while self.decode.step() | self.prefill.step() or not self.network.is_quiet:
            self.network.tick()

    def finish(self):
        self.run()
        self.prefill.finish()
        self.decode.finish()
