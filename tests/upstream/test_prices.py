import pytest
from genai_prices import Usage, calc_price

from gateway.config.upstreams import PriceSettings
from gateway.core.tokens import usage_of
from gateway.dialects.costs import Receipt
from gateway.upstream.prices import Prices

pytestmark = pytest.mark.anyio

PROXY = "https://llm.example.com/v1"


def usage(prompt, output, read=0, written=0, **more):
    details = {"cached_tokens": read, "cache_write_tokens": written}
    return usage_of(prompt, output) | {"prompt_tokens_details": details} | more


async def cost_of(prices, usage, asked_for, answered_by=None):
    return (await prices.charge(usage, Receipt(usage), asked_for, answered_by)).usd


@pytest.mark.parametrize("prompt", [1000, 200_000, 200_001])
@pytest.mark.parametrize(
    ("url", "model"),
    [
        ("https://api.openai.com/v1", "gpt-4o-2024-08-06"),
        ("https://api.anthropic.com/v1", "claude-sonnet-4-5"),
        ("https://openrouter.ai/api/v1", "openai/gpt-4o-mini"),
        ("https://api.groq.com/openai/v1", "llama-3.3-70b-versatile"),
    ],
)
async def test_our_arithmetic_is_that_of_the_table(url, model, prompt):
    theirs = Usage(input_tokens=prompt, output_tokens=70, cache_read_tokens=300, cache_write_tokens=200)
    theirs.cache_write_1h_tokens = 50
    ours = usage(prompt, 70, 300, 200, cache_creation={"ephemeral_1h_input_tokens": 50})

    cost = await cost_of(Prices({}, url), ours, model)

    assert cost == pytest.approx(float(calc_price(theirs, model, provider_api_url=url).total_price))


async def test_a_reported_cost_beats_the_settings_which_beat_the_table():
    prices = Prices({"gpt-4o*": PriceSettings(input=1, cached_input=0.1, cache_write=2, output=10)}, PROXY)

    assert await cost_of(prices, usage(1000, 100, 500, 100), "gpt-4o") == pytest.approx(0.00165)
    for reported in ({"cost": 0.5}, {"cost": {"total_cost": 0.5}}, {"cost_in_usd_ticks": 5 * 10**9}):
        assert await cost_of(prices, usage(1000, 100, **reported), "gpt-4o") == pytest.approx(0.5)
    assert await cost_of(prices, usage(1000, 0, cost=-3), "gpt-4o") == pytest.approx(0.001)


async def test_an_unknown_price_is_none_and_an_alias_costs_what_answered():
    prices = Prices({}, PROXY)

    assert [await cost_of(prices, usage(10, 5), name) for name in ("my-model", "whisper-1", "")] == [None] * 3
    assert await cost_of(prices, usage(10, 5), "my-deployment", "gpt-4o") == await cost_of(
        prices, usage(10, 5), "gpt-4o"
    )
    assert await cost_of(prices, usage(10, 0), "text-embedding-3-small") > 0


@pytest.mark.parametrize(
    ("url", "name", "listed_as", "seller"),
    [
        (
            "https://generativelanguage.googleapis.com/v1beta/openai",
            "models/gemini-3.8-flash",
            "gemini-3.8-flash",
            "google",
        ),
        ("https://aiplatform.googleapis.com/v1", "google/gemini-3.8-flash", "gemini-3.8-flash", "google"),
        ("https://openrouter.ai/api/v1", "openai/gpt-6.2-sol", "gpt-6.2-sol", "openai"),
        (
            "https://bedrock-mantle.us-east-1.api.aws/v1",
            "anthropic.claude-sonnet-5-5",
            "anthropic.claude-sonnet-5-5",
            "aws",
        ),
        ("https://api.anthropic.com/v1", "claude-sonnet-5-6", "claude-sonnet-5-6", "anthropic"),
        (PROXY, "mistral-nemo", "mistral-nemo", "mistral"),
        ("http://localhost:4000/v1", "anthropic/claude-haiku-4-5", "claude-haiku-4-5", "anthropic"),
        ("http://localhost:4000/v1", "deepseek-chat", "deepseek-chat", "deepseek"),
    ],
)
async def test_a_name_finds_its_price(url, name, listed_as, seller):
    listed = calc_price(Usage(input_tokens=1000, output_tokens=70), listed_as, provider_id=seller)

    assert await cost_of(Prices({}, url), usage(1000, 70), name) == pytest.approx(float(listed.total_price))


@pytest.mark.parametrize("host", ["localhost:11434", "127.0.0.1:8001", "[::1]", "host.docker.internal"])
@pytest.mark.parametrize("name", ["deepseek-r1:8b", "mistral-nemo", "openai/gpt-oss-120b"])
async def test_a_model_on_this_machine_has_only_the_operators_price(host, name):
    url = f"http://{host}/v1"

    assert await cost_of(Prices({}, url), usage(1000, 70), name) is None
    assert await cost_of(Prices({"*": PriceSettings(input=0)}, url), usage(1000, 70), name) == 0


async def test_the_operators_price_holds_under_a_prefix_and_searches_are_added():
    prices = Prices({"claude-*": PriceSettings(input=1)}, PROXY)
    searched = usage(1000, 0, server_tool_use={"web_search_requests": 2})

    assert await cost_of(prices, searched, "anthropic/claude-haiku-4-5") == pytest.approx(0.021)


@pytest.mark.parametrize("odd", [10**30, -5, "7", None, [], {"a": 1}, [{"type": [], "input_tokens": "x"}, 3]], ids=str)
async def test_odd_counts_leave_the_plain_tokens_priced(odd):
    fields = dict.fromkeys(["iterations", "speed", "service_tier", "cache_creation", "server_tool_use"], odd)
    reported = usage(1000, 0) | fields | {"prompt_tokens_details": {"audio_tokens": odd, "image_tokens": odd}}

    assert 0.004 <= await cost_of(Prices({}, PROXY), reported, "gpt-realtime") <= 0.032
