"""The knowledge base. It imports nothing from the gateway, and nothing heavy until it is used.

A file is loaded (`folder`, `loaders`) as documents, in another process (`workers`), by the reader for its kind (`pdf`,
`office`, `sheets`; they share `package`, `tables` and `reading`). Each document is cleaned (`cleaning`) and cut
(`splitting`) into chunks, and those into passages that fit the embedder; that makes its record (`records`).

Writes (`uploads`, `writing`, `ordering`) go in batches to the `index`, which keeps records and vectors in Qdrant
(`store`), either `embedded` or `served`, and finds them by meaning (`models`) and by words (`terms`, `bm25`,
`keyword_index`).

A query may be rewritten (`rewriting`). Its hits are fused and reranked (`ranking`), and grow back into documents
(`recall`). `base` puts it all behind `KnowledgeBase`.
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
