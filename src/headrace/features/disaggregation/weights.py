"""Identifies a worker's weights and adapters by their content, because a name may mean different weights elsewhere."""

from typing import Protocol

from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.features.disaggregation.peer_messages import WeightsId
from headrace.runner.model import LoadedModel


class ServedWeights(Protocol):
    @property
    def id(self) -> WeightsId:
        """Identifies the model's current weights."""

    def adapter(self, slot: int) -> bytes:
        """Returns a hash of the adapter's tensors and scales, which is empty for slot 0."""


class HashedWeights:
    """Implements `ServedWeights`, and rehashes after each weight update."""

    def __init__(self, args: ModelArgs, model: LoadedModel) -> None:
        self._model = model
        model.provenance.hash_checkpoint(args)
        exact, sample = model.provenance.weights(), model.fingerprint()
        self.id = WeightsId(launched=exact, present=exact, launched_sample=sample, present_sample=sample)
        model.after_update.append(self._follow_update)

    def adapter(self, slot: int) -> bytes:
        return self._model.provenance.adapter(slot)

    def _follow_update(self) -> None:
        self.id = replace(self.id, present=self._model.provenance.weights(), present_sample=self._model.fingerprint())


def may_connect(ours: WeightsId, theirs: WeightsId) -> bool:
    """Whether two workers may connect, which they may if their weights match now or matched at launch.

    Accepting the launch weights keeps workers connected while a weight update has reached only some of them.
    """
    samples = {ours.launched_sample, ours.present_sample} & {theirs.launched_sample, theirs.present_sample}
    return bool(samples) and (ours.launched == theirs.launched or _either_was_updated(ours, theirs))


def are_same(ours: WeightsId, theirs: WeightsId) -> bool:
    """Whether two workers have the same weights now, so that one may use the other's KV."""
    if ours.present == theirs.present:
        return True
    # A worker that is launched during training loads a checkpoint, while the older workers received the same weights as
    # updates, perhaps in another dtype. The exact hashes then differ, so the hashes of sampled values decide.
    joined_later = ours.launched != theirs.launched and _either_was_updated(ours, theirs)
    return joined_later and ours.present_sample == theirs.present_sample


def _either_was_updated(*ids: WeightsId) -> bool:
    return any(each.present != each.launched for each in ids)
