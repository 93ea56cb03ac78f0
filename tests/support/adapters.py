"""Random LoRA adapters in peft's format, and what peft makes of them."""

import json
from pathlib import Path

import numpy as np
from msgspec import structs
from safetensors import safe_open
from safetensors.numpy import save_file

from headrace.core.control_task import Until
from headrace.core.weight_messages import LoadAdapterReq, UnloadAdapterReq
from headrace.features.lora.slots import AdapterSlots

LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def adapter_weights(model, targets=LINEAR, rank=4, seed=0):
    rng, weights = np.random.default_rng(seed), {}
    with safe_open(Path(model) / "model.safetensors", "numpy") as file:
        for name in sorted(file.keys()):
            module = name.removesuffix(".weight")
            if module.endswith(tuple(targets)):
                outputs, inputs = file.get_slice(name).get_shape()
                for factor, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                    values = rng.normal(0, 0.5 / shape[1] ** 0.5, shape)
                    weights[f"base_model.model.{module}.lora_{factor}.weight"] = values.astype(np.float32)
    return weights


def write_adapter(folder, model, targets=LINEAR, rank=4, seed=0, weights=None, **options) -> str:
    """Writes an adapter for the checkpoint in `model`, without torch."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets} | options
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = adapter_weights(model, targets, rank, seed) if weights is None else weights
    save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


def write_with_peft(folder, base, dtype="float32", **options):
    """Returns `base` with the adapter, as PEFT reads it back. Its `unload` restores `base`."""
    import peft
    import torch

    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(**options))
    for name, values in model.named_parameters():
        if "lora_" in name:
            values.data = (torch.randn_like(values) * 0.4 / values.shape[-1] ** 0.5).to(getattr(torch, dtype))
    model.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(model.unload(), folder)


def set_slot(model, slot, path=None):
    """Load an adapter into a `LoadedModel`, or with no path unload it, as the engine would between steps."""
    call = UnloadAdapterReq(0, slot) if path is None else LoadAdapterReq(0, slot, str(path))
    task = AdapterSlots(model).task_for(call)
    try:
        wanted = next(task)
        while True:
            try:
                result = None if isinstance(wanted, Until) else wanted()
            except Exception as error:
                wanted = task.throw(error)
            else:
                wanted = task.send(result)
    except StopIteration:
        pass


class Adapted:
    """A runner that applies one adapter slot to every scheduled request."""

    def __init__(self, runner, slot):
        self._runner, self._slot, self.info = runner, slot, runner.info

    def launch(self, plan):
        scheduled_reqs = [structs.replace(scheduled_req, adapter=self._slot) for scheduled_req in plan.scheduled_reqs]
        return self._runner.launch(structs.replace(plan, scheduled_reqs=scheduled_reqs))
