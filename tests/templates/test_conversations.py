"""Random conversations reach each published template whole. `tests/support/conversations.py` has the properties."""

import pytest

from headrace.core.errors import InvalidRequestError
from headrace.service.chat.rendering import Renderer
from headrace.service.protocol.call import Conversation
from headrace.text.chat.formats.choice import choose_format
from tests.support.conversations import check_template
from tests.templates.corpus import NAMES, load, source

# These are for speech or translation, and need inputs that a chat does not have.
NOT_FOR_CHAT = [name for name in NAMES if name.endswith("-tts") or "translate" in name]


@pytest.mark.parametrize("name", sorted({*NAMES} - {*NOT_FOR_CHAT}))
def test_random_conversations(name):
    check_template(source(name), load(name), choose_format(load(name)).format, range(60))


@pytest.mark.parametrize("name", NOT_FOR_CHAT)
def test_a_template_that_is_not_for_chat_says_why_it_refuses(name):
    renderer = Renderer(load(name), choose_format(load(name)).format, None)
    with pytest.raises(InvalidRequestError, match=r"The chat template refused these messages: \S"):
        renderer.render(Conversation(messages=[{"role": "user", "content": "Hi"}]))
