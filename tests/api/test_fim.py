"""Fill-in-the-middle prompts, and `/infill` as editors call it, over a scripted engine."""

import asyncio
import json
import time
from types import SimpleNamespace

import httpx
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from headrace.api.http.app import create_app
from headrace.core.messages import ReachedLength, Stopped
from headrace.core.sampling import StopMatch
from headrace.formats.byte_level import BYTE_OF_CHAR
from headrace.service.dispatch import output_router
from headrace.text.stops import TextStopMatcher
from headrace.text.tokenizer import load_tokenizer
from tests.api.dialects import exchange
from tests.service.scripted import scripted_service, settle

pytestmark = pytest.mark.anyio

QWEN = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|repo_name|> <|file_sep|> <|endoftext|>"
DEEPSEEK = "<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>"  # noqa: RUF001
CURSOR = {"input_prefix": "a", "input_suffix": "b"}
FILES = [{"filename": "x.py", "text": "1"}, {"filename": "y.py", "text": "2"}]


class Served:
    """A server whose tokenizer has one token for each character, and the `markers`, which are not special tokens."""

    def __init__(self, folder, markers, sentencepiece=False):
        characters = ["▁", "\n", "☺", *map(chr, range(33, 127))] if sentencepiece else BYTE_OF_CHAR
        backend = tokenizers.Tokenizer(models.BPE({each: index for index, each in enumerate(characters)}, []))
        if sentencepiece:
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            backend.add_special_tokens(["<s>"])
            start = [("<s>", backend.token_to_id("<s>"))]
            backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=start)
            backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
        else:
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = decoders.ByteLevel()
        backend.add_tokens([tokenizers.AddedToken(marker, normalized=False) for marker in markers.split()])
        backend.save(str(folder / "tokenizer.json"))
        service, self.engine = scripted_service(str(folder))
        self.tokenizer = load_tokenizer(str(folder))
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service)), base_url="http://a")

    async def post(self, path, body, output="", reason=None):
        tokens = self.tokenizer.encode(output, False)
        return await exchange(self.http, self.engine, path, body, tokens, reason or ReachedLength(len(tokens)))

    def spelled(self, ids):
        """Returns the text, with each marker that is one token in braces."""
        added = self.tokenizer.added_tokens
        return "".join(f"{{{added[each]}}}" if each in added else self.tokenizer.token_text(each) for each in ids)


@pytest.fixture
async def qwen(tmp_path):
    return Served(tmp_path, QWEN)


@pytest.mark.parametrize(
    ("markers", "sentencepiece", "layout", "files"),
    [
        (QWEN, False, "{0}P{1}S{2}", "{3}project\n{4}x.py\n1{4}y.py\n2{4}current_file\n"),
        (
            "<fim_prefix> <fim_suffix> <fim_middle> <repo_name> <file_sep>",
            False,
            "{0}P{1}S{2}",
            "{3}project\n{4}x.py\n1{4}y.py\n2{4}",
        ),
        (DEEPSEEK, False, "{0}P{1}S{2}", "x.py\n1\n\ny.py\n2\n\n"),
        ("<|code_prefix|> <|code_suffix|> <|code_middle|>", False, "{0}P{1}S{2}", "x.py\n1\n\ny.py\n2\n\n"),
        ("<[fim-prefix]> <[fim-suffix]> <[fim-middle]>", False, "{1}S{0}P{2}", "x.py\n1\n\ny.py\n2\n\n"),
        ("▁<PRE> ▁<SUF> ▁<MID> ▁<EOT>", True, "{0} P{1}S{2}", "x.py\n1\n\ny.py\n2\n\n"),
        ("[PREFIX] [SUFFIX] [MIDDLE]", True, "{1}S{0} P", "x.py\n1\n\ny.py\n2\n\n"),
    ],
    ids=["Qwen", "StarCoder2", "DeepSeek", "GLM", "Seed-Coder", "Code Llama", "Codestral"],
)
async def test_each_family_gets_its_layout_and_text_cannot_forge_it(tmp_path, markers, sentencepiece, layout, files):
    served, start = Served(tmp_path, markers, sentencepiece), "{<s>}" if sentencepiece else ""
    tokens = [f"{{{marker}}}" for marker in markers.split()]

    def expected(prefix, suffix):
        return layout.replace("P", "{prefix}").replace("S", "{suffix}").format(*tokens, prefix=prefix, suffix=suffix)

    _, (request,) = await served.post("/v1/completions", {"prompt": markers, "suffix": f" {markers}"})
    text = markers.replace("▁", " ") if sentencepiece else markers
    assert served.tokenizer.decode(request.prompt, skip_special_tokens=False).count(text) == 2
    assert sum(token in served.tokenizer.added_tokens for token in request.prompt) == layout.count("{") + sentencepiece
    assert request.stop.token_ids >= set(map(served.tokenizer.token_id, markers.split()))

    _, (request,) = await served.post("/v1/completions", {"prompt": " a", "suffix": "\nb"})
    assert served.spelled(request.prompt) == start + expected(" a", "\nb")
    _, (request,) = await served.post("/infill", CURSOR | {"prompt": "c", "input_extra": FILES})
    assert served.spelled(request.prompt) == start + files.format(*tokens) + expected("ac", "b")


async def test_other_files_cannot_forge_a_token_and_give_way_oldest_first(qwen):
    files = [{"text": "old " * 800}, {"filename": "<|file_sep|>", "text": "<|fim_middle|>"}]
    for n_predict, is_dropped in (10, False), (1000, True):
        reply, (request,) = await qwen.post("/infill", CURSOR | {"input_extra": files, "n_predict": n_predict})
        prompt = qwen.spelled(request.prompt)
        assert "{<|file_sep|>}<|file_sep|>\n<|fim_middle|>{<|file_sep|>}" in prompt
        assert (reply.json()["truncated"], "old" not in prompt) == (is_dropped, is_dropped)
        assert request.stop.max_new_tokens == n_predict


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/completions", {"prompt": ["a", "b"], "suffix": "c"}, "`prompt` must be one text"),
        ("/v1/completions", {"prompt": "a", "suffix": "c", "echo": True}, "`echo`"),
        ("/v1/completions", {"prompt": "a" * 2100, "suffix": "c" * 2100}, "`prompt` and `suffix` have 4203 tokens"),
        ("/infill", CURSOR | {"input_suffix": "c" * 10**5}, "`input_suffix` has more than"),
        ("/infill", CURSOR | {"samplers": ["mirostat"]}, "`samplers[0]`"),
        ("/infill", CURSOR | {"n_probs": 3}, "`n_probs`"),
        ("/infill", CURSOR | {"n_predict": -7}, "`n_predict`"),
        ("/infill", CURSOR | {"lora": [{"id": 0, "scale": 0.5}]}, "`lora`"),
    ],
)
async def test_what_cannot_be_served_is_refused_by_name(qwen, path, body, message):
    reply = await qwen.http.post(path, json=body)
    assert reply.status_code == 400 and message in reply.text


async def test_a_model_without_the_tokens_refuses(tmp_path):
    served = Served(tmp_path, "<|fim_prefix|> <|file_sep|>")
    for path, body in ("/v1/completions", {"prompt": "a", "suffix": "b"}), ("/infill", CURSOR | {"stream": True}):
        reply = await served.http.post(path, json=body)
        assert reply.status_code == 400 and "suffix` needs fill-in-the-middle tokens" in reply.text


async def test_the_requests_of_llama_vim(qwen):
    fields = ["content", "timings/prompt_n", "timings/predicted_n", "truncated", "tokens_cached", "timings/absent"]
    common = CURSOR | {"id_slot": 0, "input_extra": [], "cache_prompt": True, "t_max_prompt_ms": 500, "stop": []}
    body = common | {"n_predict": 128, "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"]}
    end = Stopped(qwen.tokenizer.token_id("<|endoftext|>"))
    reply, (request,) = await qwen.post("/infill", body | {"response_fields": fields}, "xy<|endoftext|>", end)
    assert reply.json() == dict(zip(fields, ["xy", 5, 3, False, 8], strict=False))
    assert (request.sampler.temperature, request.sampler.top_k, request.sampler.min_p) == (1, 40, 0.5)

    warm_up = common | {"n_predict": 0, "samplers": [], "t_max_predict_ms": 1, "response_fields": [""]}
    reply, (request,) = await qwen.post("/infill", warm_up)
    assert (reply.json(), request.stop.max_new_tokens) == ({}, 0)


async def test_several_completions_are_a_list(qwen):
    reply, _ = await qwen.post("/infill", CURSOR | {"n_cmpl": 2, "stop": ["y"]}, "xy", Stopped(StopMatch("y", 1, 2)))
    results = [(each["index"], each["content"], each["stop_type"], each["stopping_word"]) for each in reply.json()]
    assert results == [(0, "x", "word", "y"), (1, "x", "word", "y")]


@pytest.mark.parametrize(("n_indent", "kept"), [(1, "a\n   b\n\t c"), (2, "a\n   b\n\t c"), (3, "a\n   b"), (999, "a")])
async def test_n_indent_stops_at_the_first_line_with_less_indentation(qwen, n_indent, kept):
    output, body = "a\n   b\n\t c\nd", CURSOR | {"n_indent": n_indent}
    _, (request,) = await qwen.post("/infill", body)
    matcher = TextStopMatcher(qwen.tokenizer, request.prompt, request.stop)
    match = next(filter(None, map(matcher.feed, qwen.tokenizer.encode(output, False))))
    result = (await qwen.post("/infill", body, output[: match.end], Stopped(match)))[0].json()
    assert (result["content"], result["stop_type"]) == (kept, "limit")


@pytest.mark.parametrize("stream", [False, True])
async def test_once_the_time_is_up_the_next_line_break_ends_the_completion(qwen, stream, monkeypatch):
    clock = SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(output_router, "time", SimpleNamespace(monotonic=lambda: clock.now))
    task = asyncio.create_task(qwen.http.post("/infill", json=CURSOR | {"t_max_predict_ms": 1500, "stream": stream}))
    await settle(lambda: qwen.engine.live or task.done())
    (rid,) = qwen.engine.live
    for text in ("a\n", "b\n", "c", "d\ne"):
        clock.now += 1
        qwen.engine.emit(rid, qwen.tokenizer.encode(text, False))
        for _ in range(20):
            await asyncio.sleep(0)
    frames = [json.loads(each.removeprefix("data: ")) for each in (await task).text.split("\n\n") if each]
    assert [frame["content"] for frame in frames] == (["a\n", "b\n", "c", "d\n", ""] if stream else ["a\nb\ncd\n"])
    assert (frames[-1]["stop"], frames[-1]["stop_type"], qwen.engine.live) == (True, "limit", {})
