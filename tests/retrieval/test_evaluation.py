import json
import math

import pytest

from retrieval import DocumentError, Settings
from tests.retrieval.samples import LEAVE, POSTGRES, REDIS

pytestmark = pytest.mark.slow


@pytest.fixture
def beir(tmp_path):
    def write(name, lines):
        (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))

    write("corpus.jsonl", [{"_id": d.doc_id, "title": d.title, "text": d.content} for d in (REDIS, POSTGRES, LEAVE)])
    queries = {"1": "cache port", "2": "holiday allowance", "unlabelled": "anything"}
    write("queries.jsonl", [{"_id": query_id, "text": text} for query_id, text in queries.items()])
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n1\tpostgres\t1\n1\tredis\t0\n2\tleave\t2\n")
    return tmp_path


def evaluate(folder):
    from retrieval.evaluation import evaluate

    return {row.method: row for row in evaluate(folder, Settings(), sample=1)}


def test_every_method_is_measured_against_the_labels(beir):
    rows = evaluate(beir)

    second_place = 1 / math.log2(3)  # where the first query's document comes; BM25 misses the second's altogether
    assert (rows["BM25"].recall, rows["BM25"].ndcg) == ({1: 0, 5: 0.5, 10: 0.5}, pytest.approx(second_place / 2))
    assert rows["score fusion"].ndcg == pytest.approx((second_place + 1) / 2)
    assert [row.queries for row in rows.values()] == [2, 2, 2, 2, 1, 1, 1]
    assert list(rows)[-2:] == ["rerank 20 (sample)", "rerank 50 (sample)"]


def test_a_bad_label_is_named_by_its_line(beir):
    (beir / "qrels/test.tsv").write_text("1\tredis\t1\n2 leave\n")

    with pytest.raises(DocumentError, match="line 2"):
        evaluate(beir)
