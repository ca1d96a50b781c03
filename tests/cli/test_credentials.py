"""Rotating the secret key: `toolway credentials reencrypt`, and what `toolway check` counts."""

import pytest

from gateway import ToolContext, tool
from tests.support.gateways import toolway

pytestmark = pytest.mark.slow

OLD, NEW = "the-old-secret-key", "the-new-secret-key"


@tool
async def length(ctx: ToolContext) -> int:
    return len(await ctx.credential("shop"))


def store(gateway, *users):
    for user in users:
        gateway.api("PUT", f"/api/users/{user}/credentials/shop", {"value": f"token-of-{user}"})


def read(gateway, user):
    return gateway.call_tool("length", headers={"x-user-id": user})["result"]


@pytest.mark.parametrize("kept_in", ["sqlite", "redis_url", "cluster_url"])
def test_the_old_key_can_be_dropped_once_all_are_encrypted_again(serve, tmp_path, request, kept_in):
    where = {} if kept_in == "sqlite" else {"redis_url": request.getfixturevalue(kept_in)}
    users = [f"u{number:02}" for number in range(20)]
    store(serve(secret_key=OLD, **where), *users)
    store(serve(secret_key=f"{NEW},{OLD}", **where), "new")

    before = toolway("check", cwd=tmp_path)
    done = toolway("credentials", "reencrypt", cwd=tmp_path)
    gateway = serve(length, secret_key=NEW, **where)
    after = toolway("check", cwd=tmp_path)

    assert "21 stored, 20 of them under an earlier secret key\n  Run `toolway credentials reencrypt`" in before.stdout
    assert (done.returncode, done.stdout) == (0, "Encrypted 20 credentials again, of 21.\n")
    assert (after.returncode, "21 stored, 0 of them under" in after.stdout) == (0, True)
    assert [read(gateway, user)["data"] for user in [*users, "new"]] == [12] * 21
    assert gateway.api("GET", "/api/users/u00/credentials") == {"credentials": ["shop"]}


def test_one_that_no_key_opens_is_counted_and_left_as_it_is(serve, tmp_path):
    store(serve(secret_key=OLD), "ann")
    serve(secret_key=NEW)

    checked = toolway("check", cwd=tmp_path)
    done = toolway("credentials", "reencrypt", cwd=tmp_path)

    assert (checked.returncode, "✗ Credentials: no secret key opens 1 of them" in checked.stdout) == (1, True)
    assert (done.returncode, "No key opens 1 credential. Add the key" in done.stderr) == (1, True)
    assert read(serve(length, secret_key=OLD), "ann")["data"] == 12
