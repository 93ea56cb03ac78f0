import json
import queue
import re

from headrace.config.flags import parse_launch_args
from headrace.core.constraint import Grammar
from headrace.core.messages import GenerateReq, Stopped, SubmitReq
from headrace.core.sampling import Sampler, StopRule
from headrace.engine.launch import launch_engine
from headrace.text.tokenizer import load_tokenizer


def test_a_random_model_obeys_and_a_bad_grammar_harms_no_other_request(tiny_model):
    grammars = [
        Grammar("json_schema", '{"type": "object", "properties": {"age": 7}}'),
        Grammar("regex", r"\d{3}-é"),
        Grammar("json_schema", '{"enum": [{"a": [1, null]}]}'),
    ]
    specs = [
        GenerateReq(serial, f"r{serial}", [100, 101], Sampler(temperature=1.0), StopRule(100), grammar=grammar)
        for serial, grammar in enumerate(grammars)
    ]
    updates, tokens, reasons = queue.SimpleQueue(), [[], [], []], {}
    engine = launch_engine(parse_launch_args({"model_path": tiny_model}), updates.put)
    try:
        engine.send(SubmitReq(specs))
        while len(reasons) < len(specs):
            for output in updates.get().outputs:
                tokens[output.serial] += output.tokens
                if output.finish_info:
                    reasons[output.serial] = output.finish_info.reason
    finally:
        engine.close()
    decode = load_tokenizer(tiny_model).decode
    assert reasons[0].status == 400
    assert isinstance(reasons[1], Stopped) and re.fullmatch(r"\d{3}-é", decode(tokens[1]))
    assert isinstance(reasons[2], Stopped) and json.loads(decode(tokens[2])) == {"a": [1, None]}
