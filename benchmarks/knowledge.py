"""The figures of benchmarks/README.md that `toolway kb eval` does not print.

python benchmarks/knowledge.py answers DIR [--keep INDEX]     how often the tool's text holds the labelled answer
python benchmarks/knowledge.py scale DIR [--passages N ...]   search time and memory, with synthetic vectors
python benchmarks/knowledge.py ingest DIR [--documents N]     indexing short documents, against the embedder alone
python benchmarks/knowledge.py quality DIR [--keep INDEX]     nDCG@10 on each half of the queries, and weak matches

`scale` and `quality` take --qdrant-url, of a server on which they may write to the collections `evaluation_*`.
"""

import argparse
import asyncio
import itertools
import json
import resource
import tempfile
import time
from pathlib import Path
from statistics import fmean, median, quantiles

import msgspec
import numpy as np

from gateway.formatters import ToolResultFormatter
from gateway.tools.knowledge import KnowledgeBaseTool
from gateway.toolspec import ToolContext
from retrieval import Document, KnowledgeBase, Settings
from retrieval.evaluation import ndcg, read_set
from retrieval.index import open_index
from retrieval.language import language_of
from retrieval.models import Embedder
from retrieval.progress import Progress
from retrieval.ranking import rank
from retrieval.recall import recall
from retrieval.settings import EMBEDDERS
from retrieval.types import Source
from retrieval.writing import Writer

OFF_TOPIC = Path(__file__).with_name("off_topic.txt")
"""Model-written questions that none of the sets answers."""


async def answers(folder: Path, settings: Settings, keep: Path | None) -> None:
    """DIR's queries must mark their answers as `metadata.answers`, with `doc`, `start` and `end`."""
    documents, _ = read_set(folder)
    texts = {document.doc_id: document.content for document in documents}
    queries = [json.loads(line) for line in (folder / "queries.jsonl").read_bytes().splitlines()]
    tool = KnowledgeBaseTool(KnowledgeBase(settings, keep))
    await tool.kb.ingest(documents)
    for max_chars in (32_000, 8000):
        found = 0
        for query in queries:
            result = await tool.run({"query": query["text"]}, ToolContext(max_chars=max_chars))
            seen = ToolResultFormatter().format_result(result).formatted[:max_chars]
            spans = (texts[a["doc"]][a["start"] : a["end"]].strip() for a in query["metadata"]["answers"])
            found += any(json.dumps(span, ensure_ascii=False)[1:-1] in seen for span in spans)
        print(f"in {max_chars:,} characters: {found} of {len(queries)} answers ({found / len(queries):.1%})")
    await tool.close()


async def quality(folder: Path, settings: Settings, keep: Path | None, beside: list[Path]) -> None:
    documents, queries = read_set(folder)
    for other in beside:
        documents += read_set(other)[0]
    kb = KnowledgeBase(settings, keep)
    await kb.ingest(documents)
    scores, is_weak = [], []
    for query in queries:
        results = kb.search(query.text, 10)
        scores.append(ndcg([result.doc_id for result in results], query))
        is_weak.append(all(result.weak for result in results[:5]))
    for name, part in ("odd queries", slice(0, None, 2)), ("even queries", slice(1, None, 2)), ("all", slice(None)):
        weak = f"{sum(is_weak[part])} of {len(is_weak[part])}"
        print(f"{name}: nDCG@10 {fmean(scores[part]):.4f}; no good match for {weak}")
    is_english = language_of(queries[0].text) != "other"
    questions = [line for line in OFF_TOPIC.read_text().splitlines() if line.isascii() == is_english]
    weak = sum(all(result.weak for result in kb.search(question)) for question in questions[1::2])
    print(f"even off-topic questions: no good match for {weak} of {len(questions[1::2])}")
    await kb.close()


async def ingest(folder: Path, count: int) -> None:
    """Each document is the first 200 characters of one of DIR's."""
    texts = [document.content[:200] for document in read_set(folder)[0][:count]]
    model = Embedder(EMBEDDERS["en"]).load()
    with tempfile.TemporaryDirectory() as index:
        kb = KnowledgeBase(path=index)
        await kb.ingest([Document(doc_id="first", content="This loads the embedder.")])
        began = _clocks()
        model.encode_document([f"{n}\n{text}" for n, text in enumerate(texts)], show_progress_bar=False)
        alone = _clocks() - began
        await kb.ingest(Document(doc_id=str(n), content=text) for n, text in enumerate(texts))
        whole = _clocks() - began - alone
        await kb.close()
    for clock, embedding, indexing in zip(("elapsed", "CPU"), alone, whole, strict=True):
        print(f"{clock}: the embedder {embedding:.1f} s, indexing {indexing:.1f} s, {indexing / embedding:.2f} times")


def _clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def scale(folder: Path, settings: Settings, sizes: list[int]) -> None:
    """The corpus is repeated under new ids, and its vectors are random. Queries are really embedded."""
    documents, queries = read_set(folder)
    index = open_index(settings, None, Progress())
    random, dimensions = np.random.default_rng(0), len(index.main_embedder.query(""))
    index.main_embedder.passages = lambda texts: random.normal(size=(len(texts), dimensions)) / dimensions**0.5
    copies = (msgspec.structs.replace(d, doc_id=str(n)) for n, d in enumerate(itertools.cycle(documents)))
    for size in sorted(sizes):
        while (passages := sum(index.census.passages.values())) < size:
            with Writer(index) as writer:
                writer.add([Source(document) for document in itertools.islice(copies, 200)])
        wall, cpu = [], []
        for query in queries:
            began = time.perf_counter(), time.process_time()
            recall(rank(index, query.text, "score", 5, ["default"]), query.text, index.embedder_of, 32_000)
            wall.append(1000 * (time.perf_counter() - began[0]))
            cpu.append(1000 * (time.process_time() - began[1]))
        print(
            f"{passages:,} passages: median {median(wall):.0f} ms, p95 {quantiles(wall, n=20)[-1]:.0f} ms, "
            f"CPU {median(cpu):.0f} ms, peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024:,} MB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["answers", "scale", "ingest", "quality"])
    parser.add_argument("folder", type=Path, metavar="DIR", help="a set in BEIR layout")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the index, as for `toolway kb eval`")
    parser.add_argument("--beside", type=Path, nargs="+", default=[], help="sets with other ids, for a mixed base")
    parser.add_argument("--passages", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--documents", type=int, default=1500)
    parser.add_argument("--language", choices=["auto", *EMBEDDERS], default="auto")
    parser.add_argument("--embedder")
    parser.add_argument("--qdrant-url")
    options = parser.parse_args()
    settings = Settings(
        collection="evaluation", language=options.language, embedder=options.embedder, qdrant_url=options.qdrant_url
    )
    if options.measure == "scale":
        scale(options.folder, settings, options.passages)
    elif options.measure == "ingest":
        asyncio.run(ingest(options.folder, options.documents))
    elif options.measure == "quality":
        asyncio.run(quality(options.folder, settings, options.keep, options.beside))
    else:
        asyncio.run(answers(options.folder, settings, options.keep))
