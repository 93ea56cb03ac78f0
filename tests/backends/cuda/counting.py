"""Counts what the backend asks of a `CudaDevice`, in the same way on a GPU and on the stand-in."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace


class CountingDevice:
    """Counts graph replays, and the most events that were in flight on the main stream at once.

    An event is in flight until the host has waited for it or for a later one, so neither count depends on timing.
    """

    def __init__(self, device):
        self._device = device
        self._in_flight = []
        self._thread = threading.local()  # holds the events of the side stream that a thread has entered
        self.reset_counts()

    def __getattr__(self, name):
        return getattr(self._device, name)

    def reset_counts(self):
        """Call it after loading a model, because the warm-up replays graphs too."""
        self.replays = self.max_events_in_flight = 0

    def capture(self, work):
        replay = self._device.capture(work)

        def counted():
            self.replays += 1
            return replay()

        return counted

    def record_event(self):
        event, marker = self._device.record_event(), object()
        in_flight = getattr(self._thread, "in_flight", self._in_flight)
        in_flight.append(marker)
        self.max_events_in_flight = max(self.max_events_in_flight, len(in_flight))

        def synchronize():
            event.synchronize()
            if marker in in_flight:
                del in_flight[: in_flight.index(marker) + 1]

        return SimpleNamespace(synchronize=synchronize)

    @contextmanager
    def side_stream(self):
        self._thread.in_flight = []
        with self._device.side_stream():
            yield
        del self._thread.in_flight
