"""`toolway sessions`."""

import pytest

from tests.support.gateways import toolway
from tests.support.model import call, say

KEYS = [{"name": "web", "key": "web-secret-for-tests"}, {"name": "app", "key": "app-secret-for-tests"}]


def test_sessions_move_from_sqlite_to_redis_with_their_tokens(serve, model, tmp_path, redis_url):
    old = serve(keys=KEYS)
    token = old.create_session("s1", allowed_tools=["calculator"], mode="auto")["token"]
    old.using("app-secret-for-tests").create_session("s1")
    model.will(call("calculator", expression="6*7"), say("42."), say("Yes."))
    old.using(token).chat("6*7?")

    export = toolway("sessions", "export", cwd=tmp_path).stdout
    new = serve(keys=KEYS, redis_url=redis_url)
    imported = toolway("sessions", "import", "-", input=export, cwd=tmp_path)

    assert imported.stdout == "Imported 2 sessions.\n"
    assert token not in export
    new.using(token).chat("Sure?")
    assert (model.last.texts, model.last.tool_names) == (["6*7?", None, "42", "42.", "Sure?"], ["calculator"])


@pytest.mark.parametrize(
    ("settings", "arguments", "complaint"),
    [
        ("", ["export", "s1"], "There is no session 's1'"),
        ("sessions: {store: memory}", ["import", "toolway.yaml"], "only the server has its sessions"),
    ],
)
def test_a_failure_is_one_line(tmp_path, settings, arguments, complaint):
    (tmp_path / "toolway.yaml").write_text(settings)

    ended = toolway("sessions", *arguments, cwd=tmp_path)

    [line] = ended.stderr.splitlines()
    assert (ended.returncode > 0, ended.stdout) == (True, "")
    assert complaint in line
