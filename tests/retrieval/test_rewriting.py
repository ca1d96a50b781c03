import pytest

from retrieval.rewriting import rewrite

pytestmark = pytest.mark.anyio

FOLLOW_UP = [
    {"role": "user", "content": [{"type": "text", "text": "What is Postgres?"}]},
    {"role": "assistant", "content": None, "tool_calls": []},
    {"role": "tool", "content": "A long result"},
    {"role": "assistant", "content": "A database."},
    {"role": "user", "content": "and its port?"},
]


def model(reply, prompts=None):
    async def answer(messages):
        if prompts is not None:
            prompts.append(messages[-1]["content"])
        if isinstance(reply, Exception):
            raise reply
        return reply

    return answer


async def test_a_follow_up_is_rewritten_from_what_was_said():
    prompts = []

    query = await rewrite("its port", FOLLOW_UP, model('<think>\nhm\n</think>\n"Postgres port"', prompts))

    assert query == "Postgres port"
    assert "user: What is Postgres?\nassistant: A database.\nuser: and its port?" in prompts[0]


async def test_a_first_question_is_not_rewritten():
    assert await rewrite("Postgres", FOLLOW_UP[:3], model("something else")) == "Postgres"


@pytest.mark.parametrize("reply", [ConnectionError("down"), "", "Sure!\nHere it is.", "x" * 600])
async def test_the_query_stands_if_the_model_fails(reply):
    assert await rewrite("its port", FOLLOW_UP, model(reply)) == "its port"
