"""Control tasks that change the fake runner's weights and release its memory, as the real ones do to a model."""

from concurrent.futures import Future

from headrace.core.control_task import Until, run_in_thread
from headrace.core.errors import InvalidRequestError
from headrace.core.messages import SetWeightVersionReq
from headrace.core.weight_messages import ReleaseMemoryReq, ResumeMemoryReq, UpdateFromDiskReq
from tests.sim.coverage import Event

BAD_CHECKPOINT = "bad"


class Trainer:
    def __init__(self, scheduler, runner, on_event=lambda _: None):
        self.job = None  # offloaded work, which ends when the world says so
        self.is_writing = False
        self._scheduler = scheduler
        self._runner = runner
        self._on_event = on_event

    def task_for(self, call):
        if isinstance(call, SetWeightVersionReq):
            return self._relabel(call)
        control_tasks = {UpdateFromDiskReq: self._update, ReleaseMemoryReq: self._sleep, ResumeMemoryReq: self._wake}
        return control_tasks[type(call)](call) if type(call) in control_tasks else None

    def start(self, work):
        assert self.job is None, "two exclusive control tasks ran together"
        self.job = (Future(), work)
        return self.job[0]

    def finish_job(self):
        (future, work), self.job = self.job, None
        try:
            future.set_result(work())
        except InvalidRequestError as error:
            future.set_exception(error)

    def _relabel(self, call):
        """Waits for nothing, so that the version also changes in the middle of updates."""
        yield from ()
        self._runner.version = call.weight_version
        self._scheduler.set_weight_version(call.weight_version)
        return "Weight version updated."

    def _update(self, call):
        yield Until.EXCLUSIVE
        yield from run_in_thread(lambda: self._stage(call.model_path))
        yield Until.NO_STEP_IN_FLIGHT
        self._on_event(Event.WEIGHT_SWAP)
        self.is_writing = True
        yield from run_in_thread(self._swap)
        self.is_writing = False
        self._runner.version = call.weight_version or self._runner.version
        self._scheduler.weights_changed(call.weight_version)
        return "updated"

    def _stage(self, path):
        if path == BAD_CHECKPOINT:
            self._on_event(Event.FAILED_UPDATE)
            raise InvalidRequestError("the checkpoint is bad")

    def _swap(self):
        self._runner.weights += 1

    def _sleep(self, _):
        yield Until.EXCLUSIVE
        yield Until.NO_STEP_IN_FLIGHT
        self._on_event(Event.SLEEP)
        self._scheduler.asleep = True
        self._scheduler.retract_all()
        self._scheduler.weights_changed(None)
        yield from run_in_thread(self._runner.lose_kv)
        return "asleep"

    def _wake(self, _):
        yield Until.EXCLUSIVE
        self._scheduler.asleep = False
        return "awake"
