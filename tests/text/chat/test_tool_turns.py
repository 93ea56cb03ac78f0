import itertools
import re

import pytest

from headrace.text.chat.message import IMAGE_MARK
from headrace.text.chat.tool_turns import one_call_each, strays_as_text, with_named_results

CALLS = [{"id": name, "function": {"name": "f", "arguments": {}}} for name in "ab"]


@pytest.mark.parametrize("rewrite", [one_call_each, strays_as_text, with_named_results])
def test_images_keep_their_order_beside_a_result_that_answers_no_call(rewrite):
    for ids in itertools.permutations("abx"):
        results = [{"role": "tool", "tool_call_id": name, "content": IMAGE_MARK + name} for name in ids]
        rewritten = rewrite([{"role": "assistant", "content": "", "tool_calls": CALLS}, *results])
        assert tuple(re.findall(f"{IMAGE_MARK}(.)", "".join(message["content"] for message in rewritten))) == ids
