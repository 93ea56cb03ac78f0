from tests.images.conftest import tiny_qwen, tiny_smolvlm

__all__ = ["tiny_qwen", "tiny_smolvlm"]
