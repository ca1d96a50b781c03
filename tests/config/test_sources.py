"""toolway.yaml and the environment."""

import pytest

from gateway import Config
from gateway.config import KeySettings
from gateway.errors import ConfigError

URL = "https://llm.example.com/v1"
UPSTREAM = f"upstreams:\n  - base_url: {URL}\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text=None, encoding="utf-8", **environ):
        if text is not None:
            (tmp_path / "toolway.yaml").write_bytes(text.encode(encoding))
        return Config.from_env(environ=environ)

    return read


@pytest.mark.parametrize("text", [None, "", "# Nothing yet\n", "keys:\nupstreams: []\nsessions:\n"])
def test_no_setting_is_needed(read, tmp_path, text):
    config = read(text, OPENAI_BASE_URL=URL, LLM_BASE_URL="", TOOLWAY_API_KEY=" ")

    assert (config.upstreams, config.keys, config.sessions.store) == ([], [], "sqlite")
    assert config.data_dir == tmp_path / ".toolway"


def test_the_variables_define_an_upstream_a_key_and_the_stores(read):
    config = read(
        LLM_BASE_URL=URL,
        AI_API_BASE="https://other.example.com",
        AI_API_KEY="sk-1\r",
        LLM_MODEL="",
        AI_MODEL="big",
        LLM_CONTEXT_TOKENS="4096",
        TOOLWAY_API_KEY="sixteen-letters!",
        TOOLWAY_REDIS_URL="redis://redis",
        TOOLWAY_QDRANT_URL="http://qdrant:6333",
    )

    [upstream], [key] = config.upstreams, config.keys
    assert (upstream.base_url, upstream.api_key, upstream.default_model) == (URL, "sk-1", "big")
    assert upstream.context_tokens == 4096
    assert (key.name, key.key, key.admin) == ("default", "sixteen-letters!", True)
    assert (config.redis_url, config.rag.qdrant_url) == ("redis://redis", "http://qdrant:6333")


def test_the_file_wins_over_the_variables(read):
    text = (
        UPSTREAM
        + "keys: [{name: web, key: my-secret-for-tests}]\nredis_url: redis://mine\nrag: {qdrant_url: 'http://mine'}"
    )
    others = dict.fromkeys(["LLM_BASE_URL", "TOOLWAY_API_KEY", "TOOLWAY_REDIS_URL", "TOOLWAY_QDRANT_URL"], "other")

    config = read(text, **others)

    assert ([each.base_url for each in config.upstreams], [each.key for each in config.keys]) == (
        [URL],
        ["my-secret-for-tests"],
    )
    assert (config.redis_url, config.rag.qdrant_url) == ("redis://mine", "http://mine")


def test_a_variable_is_text_and_never_yaml(read):
    text = 'keys: [{name: "$${A}-${B:-b}", key: "${KEY}", requests_per_minute: "${N}", admin: "${ADMIN}"}]'

    [key] = read(text, KEY="x, admin: true # ${N}", N="60", ADMIN="false").keys

    assert (key.name, key.key, key.requests_per_minute, key.admin) == ("${A}-b", "x, admin: true # ${N}", 60, False)


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "my.yaml").write_text("data_dir: data\nworkspace_dir: work\nplugins: [mine.py, a.module]")

    config = Config.from_env(tmp_path / "my.yaml", environ={})

    assert (config.data_dir, config.workspaces) == (tmp_path / "data", tmp_path / "work")
    assert config.rag.knowledge_dir == tmp_path / "knowledge"
    assert [each.source for each in config.plugin_list] == [str(tmp_path / "mine.py"), "a.module"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    text = (
        UPSTREAM
        + "    query: {api-version: 2024-10-21}\nagents:\n  助手:\n    system_prompt: |\n      你好\n      Hi\n"
    )

    config = read(text.replace("\n", "\r\n"), encoding)

    assert config.agents["助手"].system_prompt == "你好\nHi\n"
    assert config.upstreams[0].query == {"api-version": "2024-10-21"}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("upstream: []", "toolway.yaml: upstream is not a known field; did you mean upstreams?"),
        ("keys: [{name: a, key: hunter2, tool: []}]", "keys[0].tool is not a known field; did you mean tools?"),
        ("agents: {a: {context: {polcy: summarize}}}", "did you mean policy?"),
        ("keys: [{name: a, key: 12345}]", "keys[0].key is not valid: expected `str`, got `int`; put it in quotes"),
        ("agents: {a: {}, b: {max_steps: 0}}", "agents.b.max_steps is not valid"),
        ("default_mode: automatic", "default_mode is not valid"),
        ("upstreams: [{api_key: hunter2}]", "upstreams[0].base_url is missing"),
        ("upstreams: [{base_url: llm.example.com}]", "base_url must be a URL"),
        (f"upstreams: [{{base_url: '{URL}/chat/completions'}}]", "must stop before /chat/completions"),
        (UPSTREAM + "    fallback: main", "is not another upstream's name"),
        (UPSTREAM + "    ca_file: ca.pem", "ca_file of the upstream 'main' does not exist"),
        (UPSTREAM + "    api_key: ${UNSET}", "upstreams[0].api_key uses ${UNSET}, which is not set"),
        ("keys: [{name: web, key: '${EMPTY}'}]", "keys[0].key uses ${EMPTY}"),
        ("keys: [{name: web, key: ' '}]", "the key named 'web' has fewer than 16 characters"),
        ("keys: [{name: web, key: ' hunter2-hunter2 '}]", "make one with `openssl rand -hex 32`"),
        ("approvals: {webhook: 'http://hook/hunter2'}", "write `webhooks: [{url: URL, secret: SECRET}]`"),
        ("keys: [{name: web, key: }]", "keys[0].key is not valid"),
        ("keys: [{name: web, key: ${EMPTY}}]", 'put "${VAR}" in quotes'),
        ("keys: [{name: a, key: hunter2}, {name: a, key: other}]", "are named 'a'"),
        ("keys: [{name: a, key: hunter2}, {name: b, key: 'hunter2 '}]", "have the same secret"),
        ("keys: []\nkeys: []", "line 2: keys is given twice"),
        ("keys:\n\t- {name: a, key: hunter2}", "line 2: it has a tab"),
        ("default_mode:\N{NO-BREAK SPACE}auto\nkeys: []", "has a no-break space"),
        ("keys: [{name: a, key: *hunter2}]", "line 1"),
        ("keys: [{name: a, key: !hunter2 }]", "line 1"),
        ("cors_origins: [app.example.com]", "is not an origin such as"),
        ("redis_url: redis://me:hunter2/x@redis", "percent-encode"),
        ("sessions: {store: redis}", "redis_url is not set"),
        ("sessions: {timezone: Beijing}", "is not an IANA name"),
        ("- a list", "at its top level"),
    ],
)
def test_a_fault_is_named_and_no_secret_is_quoted(read, text, complaint):
    with pytest.raises(ConfigError) as raised:
        read(text, EMPTY="")

    assert complaint in str(raised.value)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("environ", "complaint"),
    [
        ({"LLM_API_KEY": "sk-1"}, "LLM_API_KEY is set, but LLM_BASE_URL is not"),
        ({"TOOLWAY_API_KEY": "abc"}, "^TOOLWAY_API_KEY has fewer than 16 characters; make one with `openssl"),
        ({"LLM_BASE_URL": "localhost:11434"}, "LLM_BASE_URL is not valid"),
        ({"LLM_BASE_URL": URL, "LLM_CONTEXT_TOKENS": "8k"}, "LLM_CONTEXT_TOKENS is not valid"),
    ],
)
def test_a_bad_variable_is_named(read, environ, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(**environ)


def test_a_file_that_cannot_be_read_says_why(read):
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        read("agents: {助手: {}}", "gbk")
    with pytest.raises(ConfigError, match=r"other\.yaml cannot be read"):
        Config.from_env("other.yaml")


def test_secrets_are_known_and_not_in_a_repr(read):
    config = read(
        UPSTREAM + "    api_key: s1\n    headers: {X-Auth: Bearer s2, X-Title: plain}\n"
        "keys: [{name: a, key: s3-secret-for-tests}]\nredis_url: redis://:s%404@redis\nrag: {qdrant_api_key: s5}"
    )

    assert set(filter(None, config.secrets())) == {"s1", "s2", "s3-secret-for-tests", "s@4", "s5"}
    assert repr([config, config.keys, config.upstreams]) == "[Config(...), [KeySettings(a)], [UpstreamSettings(main)]]"


def test_a_program_cannot_give_a_short_key_either():
    with pytest.raises(ValueError, match="fewer than 16 characters"):
        Config(keys=[KeySettings(name="web", key="abc")])


def test_a_program_may_give_its_folders_as_text(tmp_path):
    assert Config(data_dir=str(tmp_path)).workspaces == tmp_path / "workspaces"
    assert Config(workspace_dir=str(tmp_path)).workspaces == tmp_path
