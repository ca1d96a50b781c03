import pytest

from gateway.config import UpstreamSettings
from gateway.tools.mcp.settings import McpServerSettings


def masked_for(name):
    holders = {
        "upstream": UpstreamSettings(base_url="http://127.0.0.1:1/v1", headers={name: "the-value"}),
        "server": McpServerSettings(url="http://127.0.0.1:1/mcp", headers={name: "the-value"}),
    }
    return [kind for kind, settings in holders.items() if "the-value" in settings.secrets()]


@pytest.mark.parametrize("name", ["X-Api-Key", "Authorization", "DB_PASSWD", "GITHUB_PAT", "X-Credential", "sig"])
def test_a_secrets_name_is_one_everywhere(name):
    assert masked_for(name) == ["upstream", "server"]


def test_other_values_are_left_alone():
    assert masked_for("X-Path") == masked_for("X-Compat") == []
    assert masked_for("X-Auth-Mode") == ["upstream"]
