import subprocess
import sys

import msgspec
import pytest

from gateway.tools.mcp import McpServerSettings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either `command` or `url`"),
        ({"command": "x", "url": "https://mcp.test"}, "and not both"),
        ({"command": "x", "headers": {"A": "b"}}, "credentials in `env`"),
        ({"url": "https://mcp.test", "env": {"A": "b"}}, "credentials in `headers`"),
        ({"url": "mcp.test/mcp"}, "must begin with http"),
        ({"url": "https://mcp.test", "headers": {"A": "b\nc"}}, "one line"),
    ],
)
def test_a_bad_entry_says_what_to_change(settings, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        msgspec.convert(settings, McpServerSettings)


@pytest.mark.parametrize(
    ("settings", "secrets"),
    [
        ({"command": "x", "env": {"GITHUB_TOKEN": "t1-abc", "LOG_LEVEL": "info"}}, {"t1-abc"}),
        (
            {"command": "x", "args": ["--api-key", "k1-abc", "--token=t2-abc", "--no-auth", "/srv/data"]},
            {"k1-abc", "t2-abc"},
        ),
        ({"command": "x", "env": {"DATABASE_URL": "postgres://me:p%40ss@db.test/shop"}}, {"p%40ss", "p@ss"}),
        ({"url": "https://mcp.test/?apiKey=k2-abc&v=2", "headers": {"X-Team": "ops"}}, {"k2-abc"}),
        ({"url": "https://mcp.test", "headers": {"Authorization": "Bearer t3-abc"}}, {"Bearer t3-abc", "t3-abc"}),
    ],
)
def test_secrets_are_told_from_ordinary_values(settings, secrets):
    assert set(msgspec.convert(settings, McpServerSettings).secrets()) == secrets


def test_reading_the_configuration_loads_no_heavy_library():
    code = "import sys, gateway.tools.mcp, gateway.tools.http_request, gateway.tools.web_search; print(*sys.modules)"

    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()

    assert not {"mcp", "httpx", "httpx2", "ddgs", "lxml", "w3lib"} & set(loaded)
