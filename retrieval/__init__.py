"""The knowledge base. It imports nothing from the gateway, and nothing heavy until it is used.

A file is loaded (`loaders`, `folder`) as documents. A document is cleaned (`cleaning`) and cut (`splitting`) into
chunks, and those into passages that fit the embedder; that makes its record (`records`). `index` keeps the records and
vectors in Qdrant (`store`) in step with BM25 (`bm25`, `terms`). A query may be rewritten (`rewriting`); its hits are
fused and reranked (`ranking`), and grow back into documents (`recall`). `base` puts it all behind `KnowledgeBase`.
"""

from retrieval.base import KnowledgeBase
from retrieval.errors import DocumentError, KnowledgeError
from retrieval.loaders import load
from retrieval.settings import Settings
from retrieval.types import Chunk, Document, DocumentInfo, Result, Status

__all__ = [
    "Chunk",
    "Document",
    "DocumentError",
    "DocumentInfo",
    "KnowledgeBase",
    "KnowledgeError",
    "Result",
    "Settings",
    "Status",
    "load",
]
