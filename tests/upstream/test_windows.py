"""A model's window, where the upstream's settings do not give it."""

import openai
import pytest

from tests.support.gateways import assistant, user
from tests.support.model import fail, say, whole

pytestmark = pytest.mark.slow


def history(tokens):
    pairs = [[user(f"Question {number}. " + "word " * 400), assistant("Yes.")] for number in range(tokens // 500)]
    return [message for pair in pairs for message in pair] + [user("Go")]


def tokens_sent(model):
    return len(model.last.raw) // 4


@pytest.mark.parametrize("field", ["max_input_tokens", "max_model_len", "context_length", "context_window"])
def test_it_comes_from_the_providers_list(serve, model, field):
    model.model_facts = {field: 8000}
    model.always(say("Hi."))

    serve().chat(history(30_000), model="agent")

    assert 2000 < tokens_sent(model) < 8000


@pytest.mark.parametrize(("name", "least", "most"), [("gpt-4", 2000, 8192), ("claude-sonnet-5-5", 190_000, 250_000)])
def test_or_else_from_the_table_of_models(serve, model, name, least, most):
    model.always(say("Hi."))

    serve().chat(history(200_000), model=name, mode="auto")

    assert least < tokens_sent(model) < most


def test_the_setting_has_the_last_word(serve, model):
    model.model_facts = {"context_length": 8000}
    model.always(say("Hi."))

    serve(upstream={"context_tokens": 64_000}).chat(history(30_000), model="agent")

    assert tokens_sent(model) > 30_000


def as_ollama(model, *, parameters=""):
    """It knows a model's window only once that is loaded."""
    loaded = []

    def answer(request):
        if request.path == "/api/generate":
            loaded.append({"name": "test-model:latest", "context_length": 6000})
        own = {"/api/ps": {"models": loaded}, "/api/show": {"parameters": parameters}, "/api/generate": {}}
        return whole(own[request.path]) if request.path in own else say("Hi.")

    model.model_facts = {"owned_by": "library"}
    model.always(answer)


@pytest.mark.parametrize(
    ("parameters", "least", "most"), [("", 1500, 6000), ("top_k 20\nnum_ctx   20000", 7000, 20_000)]
)
def test_ollama_is_asked_for_the_window_that_it_really_gives(serve, model, parameters, least, most):
    gateway = serve()
    as_ollama(model, parameters=parameters)

    gateway.chat(history(30_000), model="agent")
    asked = len(model.requests)
    gateway.chat(history(30_000), model="agent")

    assert least < tokens_sent(model) < most
    assert len(model.requests) == asked + 1


def test_a_prompt_that_ollama_would_cut_is_refused(serve, model):
    as_ollama(model)

    with pytest.raises(openai.BadRequestError, match=r"6000 \(OLLAMA_CONTEXT_LENGTH\)"):
        serve().chat("word " * 10_000, model="agent")


def test_a_server_that_only_looks_like_ollama_is_used_all_the_same(serve, model):
    model.will(fail(404), say("Hi."))

    assert serve().chat(history(30_000), model="qwen3:8b", mode="auto").text == "Hi."
    assert tokens_sent(model) > 30_000


def test_every_page_of_a_providers_models_is_listed(serve, model):
    model.models = [f"model-{number}" for number in range(45)]
    model.models_per_page = 20

    listed = serve().http.get("/v1/models").json()["data"]

    assert set(model.models) <= {each["id"] for each in listed}
