"""The embedder and the reranker. Each is loaded when first needed, and may then be used from any thread."""

import logging
import re
import threading
from collections.abc import Sequence
from hashlib import file_digest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retrieval.errors import KnowledgeError
from retrieval.progress import Progress
from retrieval.settings import RERANKERS, Settings

Vectors = NDArray[np.float32]
MAX_WINDOW = 512
"""Some models read thousands of tokens, but a passage is also the unit of an excerpt."""

_PREFIXES = {
    r"e5-.*instruct": ("Instruct: Given a question, retrieve passages that answer it\nQuery: ", ""),
    r"(^|[-_])e5-(small|base|large)": ("query: ", "passage: "),
    r"bge-(small|base|large)-en": ("Represent this sentence for searching relevant passages: ", ""),
    r"bge-(small|base|large)-zh": ("为这个句子生成表示以用于检索相关文章：", ""),
    r"nomic-embed-text": ("search_query: ", "search_document: "),
}
"""For a query and for a passage, in the families that are trained with prefixes but do not say so in their files."""
_UNRELATED = (
    "The heron stood in the shallows until the tide turned.",
    "Fold the egg whites into the batter, and bake it for an hour.",
    "The second movement of the sonata is in a minor key.",
    "A glacier carved this valley at the end of the last ice age.",
    "The goalkeeper was sent off shortly before half-time.",
    "Every bounded sequence has a convergent subsequence.",
    "The treaty was signed by both kings in the spring.",
    "Knit two rows, then cast off loosely.",
)
"""Texts on matters far apart. They show what an embedder's similarity is where there is no match."""

log = logging.getLogger("toolway.knowledge")


class _Model:
    setting: str

    def __init__(self, name: str, progress: Progress | None = None) -> None:
        self.name = name
        self._progress = progress or Progress()
        self._loaded: Any = None
        self._loading = threading.Lock()

    def load(self) -> Any:
        with self._loading:
            if self._loaded is None:
                with self._progress.stalled():
                    import sentence_transformers  # noqa: F401 - it takes seconds
                    import transformers

                transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
                try:
                    try:  # a model that has been downloaded must not wait for the network
                        self._loaded = self._open(local_files_only=True)
                    except (OSError, ValueError):
                        log.info("Downloading the %s %s", self.setting, self.name)
                        with self._progress.stalled():
                            self._loaded = self._open(local_files_only=False)
                except Exception as error:
                    raise KnowledgeError(
                        f"The model {self.name!r} could not be loaded; check rag.{self.setting}, rag.language and the "
                        f"way to Hugging Face, or name a folder that holds the model. The cause: {error}"
                    ) from error
            return self._loaded

    def _open(self, *, local_files_only: bool) -> Any:
        """Load the model and use it once: a tokenizer's first call changes it, and must not meet another."""
        raise NotImplementedError


class Embedder(_Model):
    """Turns passages and queries into vectors of length 1."""

    setting = "embedder"

    def __init__(
        self,
        name: str,
        progress: Progress | None = None,
        query_prefix: str | None = None,
        passage_prefix: str | None = None,
    ) -> None:
        """A prefix that is None here, and unknown for the family, is left to the model's own files."""
        super().__init__(name, progress)
        known = (pair for family, pair in _PREFIXES.items() if re.search(family, Path(name).name, re.IGNORECASE))
        for_query, for_passage = next(known, (None, None))
        self._query_prefix = for_query if query_prefix is None else query_prefix
        self._passage_prefix = for_passage if passage_prefix is None else passage_prefix

    def identity(self) -> str:
        """Changes when the vectors of passages would."""
        return self._weights_identity() + (self._passage_prefix or "")

    def _weights_identity(self) -> str:
        """A folder is known by what it holds, wherever it is."""
        if not Path(self.name).is_dir():
            return self.name
        digests = []
        for path in sorted(Path(self.name).glob("[!.]*")):
            if path.is_file():
                with path.open("rb") as file:
                    digests.append(file_digest(file, "sha256").hexdigest())
        return "".join(digests)

    def _open(self, *, local_files_only: bool) -> Any:
        from sentence_transformers import SentenceTransformer
        from tokenizers import Tokenizer

        full_precision = {"dtype": "float32"}  # some are saved at half, at which most processors are far slower
        model = SentenceTransformer(self.name, local_files_only=local_files_only, model_kwargs=full_precision)
        self._counter = Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
        self._counter.no_truncation()
        self._counter.no_padding()
        self._unrelated = self._encode(model.encode_document, _UNRELATED, self._passage_prefix)
        own = [model.prompts.get(name) or "" for name in ("document", "passage", "corpus")]
        prefixes = own if self._passage_prefix is None else [self._passage_prefix]
        longest = max(len(self._counter.encode(prefix, add_special_tokens=False)) for prefix in prefixes)
        self._window = min(model.max_seq_length or MAX_WINDOW, MAX_WINDOW) - longest - 4
        return model

    @property
    def window(self) -> int:
        """The tokens of our text that the model reads, after its own markers and prefix."""
        self.load()
        return self._window

    def tokens(self, text: str) -> int:
        self.load()
        return len(self._counter.encode(text, add_special_tokens=False))

    def fitting(self, text: str, tokens: int) -> int:
        """How many of the text's characters make at most so many tokens."""
        self.load()
        offsets = self._counter.encode(text, add_special_tokens=False).offsets
        return len(text) if len(offsets) <= tokens else max(1, offsets[tokens][0])

    def passages(self, texts: Sequence[str]) -> Vectors:
        # Short texts gain from large batches. Long ones lose, to padding and to the processor's cache.
        batch_size = 32 if max(map(len, texts)) < 400 else 8
        return self._encode(self.load().encode_document, texts, self._passage_prefix, batch_size)

    def query(self, text: str) -> Vectors:
        return self._encode(self.load().encode_query, text, self._query_prefix)

    def chance_similarity(self, query: Vectors) -> float:
        """How similar the query is to texts that have nothing to do with it: near 0 in some models, 0.7 in others."""
        self.load()
        return float(np.median(self._unrelated @ query))

    @staticmethod
    def _encode(encode: Any, texts: str | Sequence[str], prefix: str | None, batch_size: int = 8) -> Vectors:
        given = texts if isinstance(texts, str) else list(texts)
        vectors = encode(
            given, prompt=prefix, batch_size=batch_size, normalize_embeddings=True, show_progress_bar=False
        )
        return np.asarray(vectors, dtype=np.float32)


class Reranker(_Model):
    """Scores passages by reading each together with the query."""

    setting = "reranker"

    def _open(self, *, local_files_only: bool) -> Any:
        from sentence_transformers import CrossEncoder
        from torch.nn import Sigmoid

        model = CrossEncoder(self.name, local_files_only=local_files_only, activation_fn=Sigmoid())
        model.predict([("", "")], show_progress_bar=False)
        return model

    def scores(self, query: str, texts: Sequence[str]) -> list[float]:
        pairs = [(query, text) for text in texts]
        return [float(score) for score in self.load().predict(pairs, batch_size=4, show_progress_bar=False)]


class Rerankers:
    """The reranker that the settings name, or else the default for the language of what is read."""

    def __init__(self, settings: Settings, progress: Progress | None = None) -> None:
        if name := settings.reranker or RERANKERS.get(settings.language):
            self._english = self._other = Reranker(name, progress)
        else:
            self._english = Reranker(RERANKERS["en"], progress)
            self._other = Reranker(RERANKERS["multilingual"], progress)

    def choose(self, *, is_foreign: bool) -> Reranker:
        return self._other if is_foreign else self._english
