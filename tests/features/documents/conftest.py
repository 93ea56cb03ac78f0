from tests.multimodal.conftest import tiny_ocr, tiny_qwen, tiny_smolvlm

__all__ = ["tiny_ocr", "tiny_qwen", "tiny_smolvlm"]
