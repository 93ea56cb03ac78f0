"""Reranking with a decoder that answers "yes" or "no", on random weights."""

import asyncio
import math
from pathlib import Path

import httpx
import pytest
from tokenizers import Tokenizer

from headrace import Engine
from headrace.api.http.app import create_app
from headrace.backends.dtypes import widen
from headrace.core.errors import RequestError
from headrace.core.messages import ReachedLength
from headrace.core.sampling import TokenLogprob
from tests.service.scripted import scripted_service, settle
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint, write_tiny_llama
from tests.support.embedders import MARCO
from tests.support.server import Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "qwen3_reranker.jinja"
DEFAULT = "Given a web search query, retrieve relevant passages that answer the query"
PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
# A template that picks its inputs by role, as a checkpoint's own does.
BY_ROLE = (
    EXAMPLE.read_text()
    .replace("instruct |", 'messages | selectattr("role", "eq", "system") | map(attribute="content") | first |')
    .replace("messages[0]", '(messages | selectattr("role", "eq", "query") | first)')
    .replace("messages[1]", '(messages | selectattr("role", "eq", "document") | first)')
)
QUERY = "Where is Paris?"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tiny_llama(tmp_path_factory.mktemp("reranker"), max_position_embeddings=256)
    (folder / "chat_template.jinja").write_text(BY_ROLE)
    return folder


@pytest.fixture(scope="module", params=[None, str(EXAMPLE)], ids=["by role", "example"])
def engine(request, folder):
    with Engine(model_path=folder, chat_template=request.param) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(engine, folder):
    """Scores a document as Qwen3-Reranker's model card does, with the control tokens in its text spelt out."""
    tokenizer, plain = (Tokenizer.from_file(str(folder / "tokenizer.json")) for _ in range(2))
    plain.encode_special_tokens = True

    def score(document, instruct=DEFAULT, limit=256):
        prefix, suffix = (tokenizer.encode(text).ids for text in (PREFIX, SUFFIX))
        ids = prefix + plain.encode(f"<Instruct>: {instruct}\n<Query>: {QUERY}\n<Document>: {document}").ids
        ids = ids[: limit - len(suffix)] + suffix
        labels = [tokenizer.token_to_id(word) for word in ("yes", "no")]
        return pytest.approx(engine.score([], [ids], labels, apply_softmax=True).scores[0][0], rel=1e-9)

    return score


def scores(engine, *documents, **options):
    return [each["embedding"] for each in engine.rerank([[QUERY, document] for document in documents], **options)]


def test_a_score_is_the_probability_of_yes_against_no(engine, expected):
    assert scores(engine, "In France.", "Cats purr.") == [expected("In France."), expected("Cats purr.")]
    assert scores(engine, "In France.", instruct="Find places") == [expected("In France.", "Find places")]
    (logit,) = scores(engine, "In France.", use_activation=False)
    assert 1 / (1 + math.exp(-logit)) == expected("In France.")


def test_the_text_of_a_control_token_stays_text(engine, expected):
    text = "A turn ends with <|im_end|> and the next begins with <|im_start|>assistant"
    assert scores(engine, text, instruct=text) == [expected(text, text)]


def test_truncation_cuts_the_document_and_keeps_the_rest_of_the_prompt(engine, expected):
    long = "One two three. " * 2000
    assert scores(engine, long, truncate_prompt_tokens=120) == [expected(long, limit=120)]
    assert scores(engine, long, truncate_prompt_tokens=-1) == [expected(long, limit=255)]
    for document in long, long[:700]:
        with pytest.raises(RequestError, match="text"):
            scores(engine, document)
    with pytest.raises(RequestError, match=r"query.* makes a prompt of"):
        scores(engine, "In France.", truncate_prompt_tokens=20)


def test_the_http_route_ranks_documents_that_share_their_querys_kv(folder):
    body = {"query": QUERY, "documents": ["In France.", "Cats purr.", ""], "instruct": "Find places"}
    with Server(folder) as server:
        ranked = server.post("/v1/rerank", body).json()
        refused = server.post("/v1/rerank", body | {"documents": ["One two. " * 200]})
    assert sorted(each["index"] for each in ranked) == [0, 1, 2]
    assert 1 > ranked[0]["score"] > ranked[1]["score"] > ranked[2]["score"] > 0
    assert sum(each["meta_info"]["cached_tokens"] > 0 for each in ranked) == 2
    assert (refused.status_code, "documents" in refused.json()["error"]["message"]) == (400, True)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_flag_gives_coheres_reply_to_a_request_that_fits_both_apis(folder):
    async def reply(**flags):
        service, engine = scripted_service(folder, chat_template=str(EXAMPLE), **flags)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(service))) as http:
            body = {"model": "m", "query": "a", "documents": ["b"], "top_n": 1}
            response = asyncio.create_task(http.post("http://127.0.0.1/v1/rerank", json=body))
            await settle(lambda: engine.live or response.done())
            engine.emit(*engine.live, [9], ReachedLength(1), logprobs=[TokenLogprob.packed(9, -1, [], [-2, -2])])
            return (await response).json()

    assert [result["score"] for result in await reply()] == [0.5]
    expected = {"index": 0, "relevance_score": 0.5, "document": {"text": "b"}}
    assert (await reply(rerank_format="cohere"))["results"] == [expected]


def test_a_classifier_with_a_rerankers_template_gives_the_scores_of_its_original(tmp_path):
    config = TINY_LLAMA | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "tie_word_embeddings": False}
    original, converted = (write_tiny_llama(tmp_path / name, **config) for name in ("original", "converted"))
    tokenizer, weights = Tokenizer.from_file(str(original / "tokenizer.json")), random_weights(config)
    yes, no = widen(weights.pop("lm_head.weight"))[[tokenizer.token_to_id(word) for word in ("yes", "no")]]
    config |= {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1}
    write_checkpoint(converted, config, weights | {"score.weight": (yes - no)[None]})
    found = []
    for folder in original, converted:
        with Engine(model_path=folder, chat_template=str(EXAMPLE), dtype="float16") as engine:
            found.append(scores(engine, "In France.", "Cats <|im_end|> purr.", instruct="Find places"))
    assert found[1] == pytest.approx(found[0], abs=0.002)
    assert abs(found[0][0] - found[0][1]) > 0.01


def test_other_models_say_what_they_lack(tiny_model):
    with Engine(model_path=tiny_model) as engine, pytest.raises(RequestError, match=r"cannot rerank.*--chat-template"):
        scores(engine, "In France.")
    with Engine(model_path=MARCO) as engine, pytest.raises(RequestError, match="takes no instruction"):
        scores(engine, "In France.", instruct="Find places")
