"""Real embedding models behind a real server, judged by transformers and called as clients call them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from grpc import StatusCode
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.api.grpc.worker import Worker, endless, ends_with
from tests.support.embedders import MARCO, MINILM, outputs_of
from tests.support.peer_fields import peer_fields
from tests.support.server import wait_until

TEXTS = [
    "The cat sits on the mat.",
    "Ünïcode, 漢字 and 🙂 in ONE line",
    "a",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers. " * 9,
]
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin is well known for its museums.", TEXTS[3], "", "Cats purr.", "About 3.7 million live in Berlin."]


def _served(model, *flags):
    with Worker(model, *flags) as server:
        yield server
        wait_until(lambda: not any(server.load()["queues"].values()) and server.load()["num_used_tokens"] == 0)
        assert not [line for line in server.log if "ERROR" in line or "WARNING" in line or "Traceback" in line]


@pytest.fixture(scope="module")
def minilm():
    yield from _served(MINILM)


@pytest.fixture(scope="module")
def marco():
    yield from _served(MARCO, "--allow-auto-truncate", "--context-length", 256)


def tokenized(model, *texts, **options):
    from transformers import AutoTokenizer

    batch = AutoTokenizer.from_pretrained(model)(*texts, **options)
    return list(zip(batch["input_ids"], batch["token_type_ids"], strict=True))


def answer(server, path, **body):
    response = server.post(path, body)
    assert response.status_code == 200, response.text
    return response.json()


def vectors(server, **body):
    return [reply["embedding"] for reply in answer(server, "/encode", **body)]


def test_the_openai_package_gets_what_transformers_computes(minilm):
    inputs = tokenized(MINILM, TEXTS)
    means = np.array([states.mean(axis=0) for states in outputs_of(MINILM, inputs)])
    http_client = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{minilm.url}/v1", api_key="unused", max_retries=0, http_client=http_client) as client:

        def create(given, **options):
            reply = client.embeddings.create(model=MINILM, input=given, **options)
            assert [item.index for item in reply.data] == list(range(len(reply.data)))
            return [item.embedding for item in reply.data]

        served = create(TEXTS)  # the package asks for base64
        assert served == create(TEXTS, encoding_format="float") == create([ids for ids, _ in inputs])
        assert create(TEXTS[0]) == create(inputs[0][0]) == served[:1]
        short, usage = create(TEXTS, dimensions=32), client.embeddings.create(model=MINILM, input=TEXTS).usage
    assert min((served * means).sum(axis=1) / np.linalg.norm(means, axis=1)) > 0.99999
    np.testing.assert_allclose(np.linalg.norm(served, axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(short, means[:, :32] / np.linalg.norm(means[:, :32], axis=1, keepdims=True), atol=0.003)
    assert usage.prompt_tokens == usage.total_tokens == sum(len(ids) for ids, _ in inputs)


@pytest.mark.parametrize("ids", [[791, 8415, 23874, 389, 279, 5634, 13], [9906, 100_000], [5] * 300])
def test_the_ids_of_another_tokenizer_are_refused(minilm, ids):
    response = minilm.post("/v1/embeddings", {"input": [[101, 1037, 102], ids], "model": "text-embedding-3-small"})
    assert response.status_code == 400 and "check_embedding_ctx_length" in response.json()["error"]["message"]


def test_vllms_options_shape_the_input_and_the_output(minilm, marco):
    def vector(given, **options):
        return answer(minilm, "/v1/embeddings", input=given, **options)["data"][0]["embedding"]

    assert vector("a", add_special_tokens=False) == vector([1037], add_special_tokens=False) != vector("a")
    assert vector("a b c", truncate_prompt_tokens=3) == vector("a")
    assert vector("word " * 999, truncate_prompt_tokens=-1) == vector("word " * 254)
    raw = np.array(vector("a", use_activation=False))
    assert np.linalg.norm(raw) > 2
    np.testing.assert_allclose(raw / np.linalg.norm(raw), vector("a"), atol=1e-6)
    pair = {"query": QUERY, "documents": DOCUMENTS[:1], "top_n": 0, "model": "any:name", "truncate_prompt_tokens": 12}
    (plain,), (squashed,) = (answer(marco, "/v1/rerank", **pair, use_activation=on) for on in (None, True))
    assert plain["meta_info"]["prompt_tokens"] == 12
    assert squashed["score"] == pytest.approx(1 / (1 + np.exp(-plain["score"])))


def test_a_client_may_send_every_default_of_a_peer(minilm, marco):
    for server, path, body in [
        (minilm, "/v1/embeddings", {"input": "a"}),
        (minilm, "/encode", {"text": "a"}),
        (marco, "/v1/rerank", {"query": "a", "documents": ["b"]}),
    ]:
        for defaults in peer_fields()[path].values():
            assert answer(server, path, **defaults | body)


def test_an_embedding_is_the_same_bits_alone_and_under_load(minilm):
    alone = [answer(minilm, "/encode", text=text)["embedding"] for text in TEXTS]
    before = minilm.metrics()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: vectors(minilm, text=TEXTS * 2), range(3))) == [alone * 2] * 3
    after = minilm.metrics()
    assert after("num_requests_total") - before("num_requests_total") == 24
    assert after("cached_tokens_total") == 0


def test_rerank_scores_and_truncates_as_transformers_does(marco):
    documents = [*DOCUMENTS, TEXTS[3] * 3]
    inputs = tokenized(MARCO, [QUERY] * len(documents), documents, truncation=True, max_length=256)
    logits = np.concatenate(outputs_of(MARCO, inputs, classifier=True))
    ranked = answer(marco, "/v1/rerank", query=QUERY, documents=documents)
    order = [entry["index"] for entry in ranked]
    assert order == np.argsort(-logits).tolist()
    np.testing.assert_allclose([entry["score"] for entry in ranked], logits[order], atol=0.02)
    assert [entry["document"] for entry in ranked] == [documents[index] for index in order]
    assert [entry["meta_info"]["prompt_tokens"] for entry in ranked] == [len(inputs[index][0]) for index in order]
    (best,) = answer(marco, "/v1/rerank", query=QUERY, documents=documents, top_n=1, return_documents=False)
    assert (best["score"], best["document"]) == (ranked[0]["score"], None)


def test_coheres_clients_get_coheres_reply_and_others_keep_sglangs(marco):
    body = {"model": "rerank-v3.5", "query": QUERY, "documents": DOCUMENTS, "top_n": 2}
    ranked = answer(marco, "/v1/rerank", **body, use_activation=True)
    expected = [
        {"index": each["index"], "relevance_score": each["score"], "document": {"text": each["document"]}}
        for each in ranked
    ]
    replies = [
        *(answer(marco, path, **body) for path in ("/v2/rerank", "/rerank")),
        answer(marco, "/v1/rerank", **body | {"documents": [{"text": text} for text in DOCUMENTS]}),
        answer(marco, "/v1/rerank", **body, max_tokens_per_doc=4096),
        marco.http.post("/v1/rerank", json=body, headers={"X-Fern-SDK-Name": "cohere"}).json(),
    ]
    assert [(reply["model"], reply["results"]) for reply in replies] == [("rerank-v3.5", expected)] * len(replies)


def test_coheres_fields_choose_the_text_that_is_scored(marco):
    def score(document, **fields):
        reply = answer(marco, "/v2/rerank", query=QUERY, documents=[document], **fields)
        return reply["results"][0]["relevance_score"], reply["usage"]["total_tokens"]

    assert score("The old mill, by the river", max_tokens_per_doc=3) == score("The old mill")
    record = {"title": "Mills", "text": "They grind.", "year": 1800}
    assert score(record) == score("They grind.")
    assert score(record, rank_fields=["title", "text"]) == score("title: Mills\ntext: They grind.")


@pytest.mark.parametrize("repeats", [(2, 3), (3, 2), (2, 2), (9, 1), (8, 9), (9, 8)])
def test_a_long_query_and_a_long_document_share_the_context(marco, repeats):
    query, document = (TEXTS[3] * count for count in repeats)
    ((ids, types),) = tokenized(MARCO, [query], [document], truncation=True, max_length=256)
    by_ids = marco.stub.Embed(pb.EmbedRequest(tokenized={"input_ids": ids}, token_type_ids=types))
    by_texts = marco.stub.Embed(pb.EmbedRequest(texts=[query, document], is_cross_encoder=True))
    assert by_texts == by_ids
    assert list(by_ids.embedding) == [answer(marco, "/v1/rerank", query=query, documents=[document])[0]["score"]]


def test_truncated_ids_keep_their_closing_marker(marco):
    ids = answer(marco, "/tokenize", prompt=TEXTS[3] * 2)["tokens"]
    assert vectors(marco, input_ids=[ids]) == vectors(marco, text=[TEXTS[3] * 2])


def test_grpc_embeds_and_tells_what_the_model_is(minilm, marco):
    reply = minilm.stub.Embed(pb.EmbedRequest(tokenized={"input_ids": [101, 1037, 102]}))
    assert ([list(reply.embedding)], reply.embedding_dim, reply.prompt_tokens) == (vectors(minilm, text=["a"]), 384, 3)
    embedder, ranker = (server.stub.GetModelInfo(pb.GetModelInfoRequest()) for server in (minilm, marco))
    assert (embedder.is_generation, embedder.num_labels, embedder.max_req_input_len) == (False, 0, 256)
    assert (ranker.is_generation, ranker.num_labels, ranker.id2label_json) == (False, 1, '{"0":"LABEL_0"}')
    assert minilm.stub.HealthCheck(pb.HealthCheckRequest()).healthy
    assert minilm.http.get("/health_generate").status_code == 200
    assert minilm.http.get("/server_info").json()["is_embedding"] is True
    with ends_with(StatusCode.INVALID_ARGUMENT, "embedding model"):
        list(minilm.stub.Generate(endless()))
    for types, message in [([0], "1 items for 2 ids"), ([0, 2], "from 0 to 1"), ([-1, 0], "from 0 to 1")]:
        with ends_with(StatusCode.INVALID_ARGUMENT, message):
            marco.stub.Embed(pb.EmbedRequest(tokenized={"input_ids": [5, 6]}, token_type_ids=types))


def test_an_abort_reaches_a_waiting_input(minilm):
    minilm.post("/pause_generation", {})
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(minilm.post, "/v1/embeddings", {"input": TEXTS, "rid": "job"})
        wait_until(lambda: minilm.load()["num_waiting_reqs"] == len(TEXTS))
        minilm.post("/abort_request", {"rid": "job_2"})
        minilm.post("/continue_generation", {})
    assert pending.result().status_code == 409
    assert "aborted" in pending.result().text


CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "model": "any"}


@pytest.mark.parametrize(
    ("model", "path", "body", "message"),
    [
        ("minilm", "/v1/embeddings", {"input": "word " * 255}, "length is 256 tokens, but `input` has 257 tokens"),
        ("minilm", "/v1/embeddings", {"input": "x" * 40_000}, "`input` has 40000 characters"),
        ("minilm", "/v1/embeddings", {"input": "word " * 2000}, "`input` has more than"),
        ("minilm", "/v1/embeddings", {"input": [101] * 257}, "`input` has 257 tokens"),
        ("minilm", "/v1/embeddings", {"input": ["a", ""]}, "`input` is empty"),
        ("minilm", "/v1/embeddings", {"input": []}, "`input` is empty"),
        ("minilm", "/v1/embeddings", {"input": ["a", 5]}, "`input` mixes"),
        ("minilm", "/v1/embeddings", {"input": [101, 30522]}, "`input` holds token id 30522"),
        ("minilm", "/v1/embeddings", {"input": "\ud800"}, "invalid Unicode"),
        ("minilm", "/v1/embeddings", {"input": "a", "dimensions": 385}, "from 1 to the model's 384"),
        ("minilm", "/v1/embeddings", {"input": "a", "dimensions": 0}, "from 1 to the model's 384"),
        ("minilm", "/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "`encoding_format`"),
        ("minilm", "/v1/embeddings", {"input": ["a"] * 22_000}, "the limit is 8388608"),
        ("minilm", "/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "`truncate_prompt_tokens`"),
        ("minilm", "/encode", {}, "exactly one of"),
        ("minilm", "/encode", {"text": []}, "`text` is empty"),
        ("minilm", "/encode", {"text": "a", "lora_path": "x"}, "`lora_path`"),
        ("minilm", "/v1/rerank", {"query": "a", "documents": ["b"]}, "cross-encoder"),
        ("minilm", "/generate", {"text": "a"}, "embedding model"),
        ("minilm", "/v1/completions", {"prompt": "a"}, "embedding model"),
        ("minilm", "/v1/chat/completions", CHAT, "embedding model"),
        ("minilm", "/v1/messages", CHAT, "embedding model"),
        ("minilm", "/v1/responses", {"input": "a"}, "embedding model"),
        ("minilm", "/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5]}, "embedding model"),
        ("marco", "/v1/embeddings", {"input": "a"}, "classifier"),
        ("marco", "/encode", {"text": "a", "dimensions": 1}, "classifier"),
        ("marco", "/v1/rerank", {"query": "", "documents": ["b"]}, "`query` is empty"),
        ("marco", "/v2/rerank", {"query": "a", "documents": ["b", {"text": 5}]}, "`documents[1]`"),
        ("marco", "/v1/rerank", {"query": "a", "documents": []}, "`documents` is empty"),
        ("marco", "/v1/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "`top_n`"),
        ("marco", "/v1/rerank", {"query": "a", "documents": ["b"], "instruct": "c"}, "`instruct`"),
        ("server", "/v1/embeddings", {"input": "a"}, "--is-embedding"),
        ("server", "/encode", {"text": "a"}, "--is-embedding"),
        ("server", "/v1/rerank", {"query": "a", "documents": ["b"]}, "cross-encoder"),
        ("server", "/v1/score", {"query": "a", "items": ["b"]}, "`label_token_ids`"),
        ("server", "/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [-1]}, "`label_token_ids` holds"),
        ("server", "/v1/score", {"query": "a", "items": ["b"] * 9000, "label_token_ids": [5] * 1024}, "8388608"),
        ("server", "/v1/score", {"query": "a", "items": [[5]], "label_token_ids": [5]}, "both be text"),
        ("server", "/v1/score", {"query": "a", "items": [], "label_token_ids": [5]}, "`items` is empty"),
        ("server", "/v1/score", {"query": "a", "items": "b", "label_token_ids": [5], "temperature": 2}, "softmax"),
    ],
)
def test_bad_input_is_a_400_that_names_the_cause(request, model, path, body, message):
    response = request.getfixturevalue(model).post(path, body)
    assert response.status_code == 400
    assert message in response.text


def test_scores_are_the_probabilities_that_generate_reports(server):
    labels, items = [5, 900, 17], [" yes", " or no"]
    body = {"query": "Is it so?", "items": items, "label_token_ids": labels}

    def logprobs(texts):
        sampling = {"max_new_tokens": 1}
        replies = server.generate(text=texts, sampling_params=sampling, return_logprob=True, token_ids_logprob=labels)
        return np.array([[one[0] for one in reply["meta_info"]["output_token_ids_logprobs"][0]] for reply in replies])

    expected, reply = logprobs(["Is it so?" + item for item in items]), answer(server, "/v1/score", **body)
    np.testing.assert_allclose(reply["scores"], np.exp(expected))
    assert (reply["object"], reply["model"], reply["usage"]["prompt_tokens"]) == ("scoring", "org/tiny", 11)
    weights = np.exp(expected / 2)
    softened = answer(server, "/v1/score", **body, apply_softmax=True, temperature=2)["scores"]
    np.testing.assert_allclose(softened, weights / weights.sum(axis=1, keepdims=True))
    swapped = answer(server, "/v1/score", **body, item_first=True)["scores"]
    np.testing.assert_allclose(swapped, np.exp(logprobs([item + "Is it so?" for item in items])))
