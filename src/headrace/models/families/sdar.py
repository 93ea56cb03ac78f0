"""SDAR: Qwen3, dense or MoE, trained further as a block diffusion model."""

from typing import Final, Literal

from headrace.core.info import BlockSize, DiffusionInfo, Token
from headrace.models.families.qwen import Qwen3, Qwen3Moe

# Most published configs set neither value, so these defaults apply.
_BLOCK_SIZE: Final = 4
_MASK_TOKEN: Final = 151669


class Sdar(Qwen3, frozen=True, kw_only=True):
    model_type = "sdar"

    block_size: BlockSize = _BLOCK_SIZE
    mask_token_id: Token = _MASK_TOKEN
    use_regular_causal: Literal[False] = False  # some later models use this architecture's name with a causal mask

    @property
    def diffusion(self) -> DiffusionInfo:
        return DiffusionInfo(self.block_size, self.mask_token_id)


class SdarMoe(Qwen3Moe, frozen=True, kw_only=True):
    model_type = "sdar_moe"

    block_size: BlockSize = _BLOCK_SIZE
    mask_token_id: Token = _MASK_TOKEN
    use_regular_causal: Literal[False] = False

    @property
    def diffusion(self) -> DiffusionInfo:
        return DiffusionInfo(self.block_size, self.mask_token_id)
