import json

import pytest

from tests.retrieval.samples import LEAVE, POSTGRES, REDIS, filler, pdf
from tests.support import needs
from tests.support.background import eventually
from tests.support.gateways import toolway, write_config
from tests.support.model import call, say


@pytest.fixture
def kb(tmp_path):
    needs.module("sentence_transformers")
    return lambda *arguments, **options: toolway("kb", *arguments, cwd=tmp_path, **options)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "knowledge").mkdir()
    (tmp_path / "knowledge/leave.md").write_text(f"# Leave\n\n{LEAVE.content}")
    return tmp_path / "knowledge"


@pytest.mark.slow
def test_with_no_server_the_commands_keep_a_base_of_their_own(kb, tmp_path):
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops/redis.md").write_text(f"# Redis\n\n## Port\n\n{REDIS.content}\x1b]0;title\x07")
    (tmp_path / "ops/scan.pdf").write_bytes(pdf(""))

    added = kb("add", "absent.md", "ops")

    assert (added.returncode, added.stdout) == (1, "Added ops/redis.md\n")
    assert "absent.md was not added: there is no such file" in added.stderr
    assert "scan.pdf was not added: it has no text" in added.stderr

    (tmp_path / "knowledge/leave.md").write_text(LEAVE.content)
    found = kb("search", "cache", "port").stdout

    assert found.startswith("1. Redis (ops/redis.md, Port)")
    assert "2. leave.md" in found
    assert "\x1b" not in found
    assert kb("remove", "ops/redis.md").returncode == 0
    assert kb("list").stdout == "leave.md\tleave.md\t58 characters\n"


@pytest.mark.slow
def test_beside_a_server_the_commands_use_its_routes_and_after_a_kill_they_do_not(kb, spawn, folder, tmp_path):
    (folder / "scan.pdf").write_bytes(pdf(""))
    (tmp_path / "postgres.txt").write_text(POSTGRES.content)
    key = {"TOOLWAY_API_KEY": "admin-secret-for-tests"}
    server = spawn(env=key).using("admin-secret-for-tests")
    eventually(lambda: "The knowledge base is up to date" in server.log, 200)

    assert kb("add", "postgres.txt", env=key).stdout == "Added postgres.txt\n"
    assert server.api("POST", "/api/knowledge/search", {"query": "5432"})["results"][0]["doc_id"] == "postgres.txt"
    assert json.loads(kb("search", "holiday", "--json", env=key).stdout)["results"][0]["title"] == "Leave"
    assert "scan.pdf was not indexed" in kb("list", env=key).stderr
    assert "is watched" in kb("remove", "leave.md", env=key).stderr
    assert "no document 'absent'" in kb("remove", "absent", env=key).stderr
    assert "Set TOOLWAY_API_KEY" in kb("list").stderr

    server.kill()

    assert [line.split("\t")[0] for line in kb("list").stdout.splitlines()] == ["leave.md", "postgres.txt"]


@pytest.mark.slow
def test_beside_a_server_another_gateway_searches_through_it_and_a_second_server_is_refused(
    kb, spawn, serve, model, folder, tmp_path
):
    server = spawn()
    eventually(lambda: "The knowledge base is up to date" in server.log, 200)
    model.will(call("knowledge_search", query="holiday"), say("25 days."))

    reply = serve().chat("How much holiday?", mode="auto")
    second = toolway("serve", "--port", 0, cwd=tmp_path)

    assert LEAVE.content in reply.results[0]["data"]["results"][0]["content"]
    assert (second.returncode, "Replicas need rag.qdrant_url" in second.stderr) == (2, True)


@pytest.mark.slow
def test_beside_a_server_that_is_still_indexing_the_model_is_told_so(kb, spawn, serve, folder):
    server = spawn(env={"OMP_NUM_THREADS": "1"})
    eventually(lambda: "The knowledge base is up to date" in server.log, 200)
    beside = serve()
    for number in range(1000):
        (folder / f"{number}.txt").write_text(filler(60, f"depot {number}"))
    eventually(lambda: server.api("GET", "/api/knowledge/status")["total"] > 500, 200)

    data = beside.call_tool("knowledge_search", {"query": "holiday"})["result"]["data"]

    assert "Indexing has not finished" in data["note"]


@pytest.mark.slow
def test_a_key_that_may_only_search_is_told_that_the_index_is_incomplete(kb, spawn, folder, tmp_path):
    (tmp_path / "no-model").mkdir()
    spawn(rag={"embedder": tmp_path / "no-model"}, keys=[{"name": "web", "key": "web-secret-for-tests"}])

    assert "some documents may be missing" in kb("search", "holiday").stderr


@pytest.mark.slow
def test_a_server_stops_without_waiting_for_its_embedder_to_load(kb, spawn, folder, tmp_path):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/sentence_transformers.py").write_text(
        "import pathlib, threading\npathlib.Path('importing').touch()\nthreading.Event().wait()"
    )
    (tmp_path / "patient.py").write_text(
        "import gateway, retrieval.base\nretrieval.base.CLOSE_SECONDS = 1e6\nplugin = gateway.Plugin()"
    )
    server = spawn(env={"PYTHONPATH": f"{tmp_path / 'slow'}:{needs.ROOT}"}, plugins=["patient.py"])
    eventually((tmp_path / "importing").exists, 200)

    server.process.terminate()

    assert server.process.wait(60) == 0


def test_several_workers_are_refused_without_a_qdrant_server(model, folder, tmp_path):
    write_config(tmp_path, model, {"redis_url": f"unix://{tmp_path}/redis.sock"})

    refused = toolway("serve", "--port", 0, "--workers", 2, cwd=tmp_path)

    assert (refused.returncode, "Several workers need rag.qdrant_url" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_eval_prints_a_row_for_each_method(kb, tmp_path):
    corpus = [{"_id": each.doc_id, "title": each.title, "text": each.content} for each in (REDIS, POSTGRES, LEAVE)]
    (tmp_path / "corpus.jsonl").write_text("\n".join(map(json.dumps, corpus)))
    (tmp_path / "queries.jsonl").write_text('{"_id": "1", "text": "holiday allowance"}')
    assert "qrels.tsv" in kb("eval", ".").stderr
    (tmp_path / "qrels.tsv").write_text("1\tleave\t1\n")

    header, *rows = kb("eval", ".").stdout.splitlines()

    assert "nDCG@10" in header
    ndcg = {row[:24].strip(): float(row.split()[-2]) for row in rows}
    assert (ndcg["BM25"], ndcg["dense"], ndcg["score fusion"], len(ndcg)) == (0, 1, 1, 7)
