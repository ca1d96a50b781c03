import json

import yaml

from tests.support.gateways import toolway
from tests.support.model import call, say
from tests.tools.sites import serving

CONFIG = "examples/research_assistant/toolway.yaml"


def test_it_searches_reads_and_cites(checkout, provider, model):
    with serving() as web:
        url = web.page("/tapir", "<h1>Tapirs</h1><p>The trunk is a snorkel.</p>", content_type="text/html")
        web.page("/search", json.dumps({"results": [{"title": "Tapirs", "url": url, "content": "All about them"}]}))
        settings = yaml.safe_load((checkout / CONFIG).read_text())
        settings["tools"]["web_search"]["searxng_url"] = web.url
        settings["tools"]["http_request"]["allow_hosts"] = [web.host]
        (checkout / CONFIG).write_text(yaml.safe_dump(settings))
        model.will(
            call("web_search", query="tapir trunk"),
            lambda asked: call("http_request", url=json.loads(asked.texts[-1])[0]["url"]),
            say(f"To breathe under water [1].\n\n[1] {url}"),
        )

        done = toolway("run", "--config", CONFIG, "--model", "researcher", "Why trunks?", cwd=checkout, env=provider)

    assert (done.returncode, done.stdout) == (0, f"To breathe under water [1].\n\n[1] {url}\n")
    assert "The trunk is a snorkel." in model.last.texts[-1]
    assert model.last.texts[0].startswith("You research questions on the web.")
    assert sorted(model.last.tool_names) == ["current_time", "http_request", "web_search"]
