"""What the tests of the three chat dialects share."""

from typing import Literal

import anthropic
import httpx2
import openai
from pydantic import BaseModel

from tests.support.server import TIMEOUT

KEY = "agent-key"
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n</tool_call>'

# Opens the reasoning block in the prompt, as DeepSeek's template does, unless reasoning is switched off.
THINKING_TEMPLATE = """\
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is not false %}<think>
{% endif %}"""


class City(BaseModel):
    name: Literal["Paris", "Rome"]
    capital: bool


def _options(key):
    return {"api_key": key, "max_retries": 0, "http_client": httpx2.Client(timeout=TIMEOUT, trust_env=False)}


def openai_client(server, strict=False):
    """If `strict`, it checks every reply against its own types. SGLang's `metadata` on a chat is outside those."""
    return openai.OpenAI(base_url=f"{server.url}/v1", _strict_response_validation=strict, **_options(KEY))


def anthropic_client(server, key=KEY):
    return anthropic.Anthropic(base_url=server.url, _strict_response_validation=True, **_options(key))
