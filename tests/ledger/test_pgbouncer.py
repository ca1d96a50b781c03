"""The ledger behind a real PgBouncer, with its default settings."""

import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.background import eventually
from tests.support.model import call, say
from tests.support.redis_servers import free_ports

pytestmark = pytest.mark.slow


@contextmanager
def pgbouncer(url, mode):
    """Gives the URL of the same database through it. In transaction mode, all clients share two connections."""
    [port] = free_ports(1)
    address, database = url.removeprefix("postgresql://toolway@").split("/")
    settings = f"""
[databases]
{database} = host=127.0.0.1 port={address.split(":")[1]} user=app
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = {mode}
default_pool_size = {2 if mode == "transaction" else 20}
server_round_robin = 1
"""

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with tempfile.NamedTemporaryFile("w", suffix=".ini") as file:
        Path(file.name).write_text(settings)
        Path(file.name).chmod(0o644)
        user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        with subprocess.Popen([needs.program("pgbouncer", "/usr/sbin/pgbouncer"), file.name], user=user) as process:
            try:
                eventually(is_listening)
                yield f"postgresql://app@127.0.0.1:{port}/{database}"
            finally:
                process.kill()


def ask(url, sql):
    return subprocess.check_output([needs.program("psql"), "-XAtc", sql, url], text=True).strip()


@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_replicas_share_the_ledger_through_pgbouncer(serve, model, postgres_url, mode):
    # A role named toolway would find the schema of that name by default.
    if not ask(postgres_url, "SELECT 1 FROM pg_roles WHERE rolname = 'app'"):
        ask(postgres_url, "CREATE ROLE app LOGIN")
    ask(postgres_url, f"GRANT CREATE ON DATABASE {postgres_url.rpartition('/')[2]} TO app")
    with pgbouncer(postgres_url, mode) as url:
        replicas = [serve(ledger={"url": url}) for _ in range(3)]

        for gateway in replicas * 3:
            model.will(call("calculator", expression="6*7"), say("42."))
            request_id = gateway.post_chat(model="agent").headers["x-request-id"]
            assert gateway.api("GET", f"/api/requests/{request_id}")["status"] == 200

        for gateway in replicas:
            assert [row["requests"] for row in gateway.api("GET", "/api/usage?group_by=model")["rows"]] == [9]
            assert len(gateway.api("GET", "/api/audit?tool=calculator")["events"]) == 9
            assert gateway.http.get("/dashboard/traffic").status_code == 200
            status = gateway.api("GET", "/api/ledger")
            assert (status["problem"], status["lost"]) == (None, 0)
        assert ask(url, "SELECT DISTINCT schemaname FROM pg_tables WHERE tableowner = 'app'") == "toolway"
        assert {ask(url, "SHOW search_path") for _ in range(2)} == {'"$user", public'}
        for gateway in replicas:
            gateway.stop()
