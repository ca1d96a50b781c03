"""The figures of docs/knowledge.md that `toolway kb eval` does not print.

python benchmarks/knowledge.py answers DIR [--keep INDEX]     how often the tool's text holds the labelled answer
python benchmarks/knowledge.py scale DIR [--passages N ...]   search time, with DIR's text and synthetic vectors
"""

import argparse
import asyncio
import itertools
import json
import resource
import time
from pathlib import Path
from statistics import median, quantiles

import msgspec
import numpy as np

from gateway.formatters import ToolResultFormatter
from gateway.tools.knowledge import KnowledgeBaseTool
from gateway.toolspec import ToolContext
from retrieval import KnowledgeBase, Settings
from retrieval.evaluation import read_set
from retrieval.index import Index
from retrieval.progress import Progress
from retrieval.ranking import rank
from retrieval.recall import recall
from retrieval.types import Source


async def answers(folder: Path, keep: Path | None) -> None:
    """DIR's queries must mark their answers as `metadata.answers`, with `doc`, `start` and `end`."""
    documents, _ = read_set(folder)
    texts = {document.doc_id: document.content for document in documents}
    queries = [json.loads(line) for line in (folder / "queries.jsonl").read_bytes().splitlines()]
    tool = KnowledgeBaseTool(KnowledgeBase(Settings(collection="evaluation"), keep))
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


def scale(folder: Path, sizes: list[int]) -> None:
    """The corpus is repeated under new ids, and its vectors are random. Queries are really embedded."""
    documents, queries = read_set(folder)
    index = Index(Settings(), None, Progress())
    random, dimensions = np.random.default_rng(0), len(index.embedder.query(""))
    index.embedder.passages = lambda texts: random.normal(size=(len(texts), dimensions)) / dimensions**0.5
    copies = (msgspec.structs.replace(d, doc_id=str(n)) for n, d in enumerate(itertools.cycle(documents)))
    for size in sorted(sizes):
        while index.passage_count < size:
            index.write([Source(next(copies))])
        wall, cpu = [], []
        for query in queries:
            began = time.perf_counter(), time.process_time()
            recall(rank(index, query.text, "score", 5), 32_000, len)
            wall.append(1000 * (time.perf_counter() - began[0]))
            cpu.append(1000 * (time.process_time() - began[1]))
        print(
            f"{index.passage_count:,} passages: median {median(wall):.0f} ms, p95 {quantiles(wall, n=20)[-1]:.0f} ms, "
            f"CPU {median(cpu):.0f} ms, peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024:,} MB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["answers", "scale"])
    parser.add_argument("folder", type=Path, metavar="DIR", help="a set in BEIR layout")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the index, as for `toolway kb eval`")
    parser.add_argument("--passages", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    if options.measure == "answers":
        asyncio.run(answers(options.folder, options.keep))
    else:
        scale(options.folder, options.passages)
