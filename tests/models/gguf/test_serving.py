import json

from tests.models.gguf.samples import PROMPT, answers, sample
from tests.support.server import Server


def test_a_server_takes_text_chats_stops_and_follows_a_grammar():
    with Server(sample("biased-llama"), "--threads", 1) as server:
        greedy = {"temperature": 0, "max_new_tokens": 30}
        reply = server.generate(text=PROMPT, sampling_params=greedy)
        assert reply["meta_info"]["prompt_tokens"] == len(answers("biased-llama")["prompt"])

        words = greedy | {"regex": "the (red|green) mill ü{3}"}
        assert server.generate(text=PROMPT, sampling_params=words)["text"].endswith(" mill üüü")
        stopped = server.generate(text=PROMPT, sampling_params=words | {"stop": " mill"})
        assert stopped["text"] in ("the red", "the green")

        schema = {"type": "json_schema", "json_schema": {"name": "colour", "schema": {"enum": ["red", "blue"]}}}
        body = {"messages": [{"role": "user", "content": "red"}], "response_format": schema, "temperature": 0}
        (choice,) = server.post("/v1/chat/completions", body).json()["choices"]
        assert json.loads(choice["message"]["content"]) in ("red", "blue")
        assert choice["finish_reason"] == "stop"
        server.assert_healthy()
