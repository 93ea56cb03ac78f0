import asyncio

import pytest

from headrace.core.errors import InvalidRequestError
from headrace.service.documents.prompt import for_page_group
from headrace.service.protocol.call import Call, DocumentOptions, Prompt
from tests.service.scripted import scripted_service
from tests.support.vision import smolvlm_folder


def test_each_of_qwens_pages_gets_its_own_frame():
    framed = "<|vision_start|><|image_pad|><|vision_end|>"
    window = for_page_group(Prompt(source=f"a\\1{framed}b", sampling={}), ("x", "y"), 3, "<|image_pad|>")
    assert (window.source, window.images) == (f"a\\1{framed}{framed}b", ("x", "y"))


def test_a_text_model_refuses_a_document():
    async def submit():
        service, _ = scripted_service(str(smolvlm_folder()))
        await service.submit(Call(prompts=[Prompt(source="a", sampling={})], document=DocumentOptions()))

    with pytest.raises(InvalidRequestError, match="takes only text"):
        asyncio.run(submit())
