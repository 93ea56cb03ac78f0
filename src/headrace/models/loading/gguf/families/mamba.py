"""The Mamba2 layers that Nemotron-H and Granite 4 share."""

from headrace.models.loading.gguf.family import GgufFamily
from headrace.models.loading.gguf.lazy_tensors import LazyTensor, a_log, reshaped
from headrace.models.loading.gguf.raw_tensors import RawTensor


def mamba2_names(module: str) -> dict[str, str]:
    names = {"ssm_in": "in_proj", "ssm_conv1d": "conv1d", "ssm_norm": "norm", "ssm_out": "out_proj"}
    names |= {"ssm_dt.bias": "dt_bias", "ssm_a": "A_log", "ssm_d": "D"}
    return {name: f"{module}.{original}" for name, original in names.items()}


class Mamba2Hybrid(GgufFamily):
    @property
    def mamba_heads(self) -> int:
        return self.keys.size("ssm.time_step_rank")

    @property
    def mamba_head_dim(self) -> int:
        return self.keys.size("ssm.inner_size") // self.mamba_heads

    def restore(self, name: str, raw: RawTensor) -> LazyTensor:
        if name == "ssm_a":
            return a_log(raw)
        return reshaped(raw, -1) if name in ("ssm_d", "ssm_norm.weight") else super().restore(name, raw)
