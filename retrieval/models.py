"""The embedder and the reranker. Each is loaded when first needed, and may then be used from any thread."""

import logging
import threading
from collections.abc import Sequence
from hashlib import file_digest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retrieval.errors import KnowledgeError
from retrieval.progress import Progress

Vectors = NDArray[np.float32]
MAX_WINDOW = 512
"""Some models read thousands of tokens, but a passage is also the unit of an excerpt."""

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
                        f"The model {self.name!r} could not be loaded; check rag.{self.setting} and the way to "
                        f"Hugging Face, or name a folder that holds the model. The cause: {error}"
                    ) from error
            return self._loaded

    def _open(self, *, local_files_only: bool) -> Any:
        """Load the model and use it once: a tokenizer's first call changes it, and must not meet another."""
        raise NotImplementedError


class Embedder(_Model):
    """Turns passages and queries into vectors of length 1."""

    setting = "embedder"

    def identity(self) -> str:
        """Changes when the vectors would. A folder is known by what it holds, wherever it is."""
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

        model = SentenceTransformer(self.name, local_files_only=local_files_only)
        self._counter = Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
        self._counter.no_truncation()
        self._counter.no_padding()
        model.encode_query("", show_progress_bar=False)
        return model

    @property
    def window(self) -> int:
        """The tokens of our text that the model reads, after its own markers and prompt."""
        model = self.load()
        prompts = [model.prompts.get(name) or "" for name in ("document", "passage", "corpus")]
        return int(min(model.max_seq_length, MAX_WINDOW)) - max(map(self.tokens, prompts)) - 4

    def tokens(self, text: str) -> int:
        self.load()
        return len(self._counter.encode(text, add_special_tokens=False))

    def fitting(self, text: str, tokens: int) -> int:
        """How many of the text's characters make at most so many tokens."""
        self.load()
        offsets = self._counter.encode(text, add_special_tokens=False).offsets
        return len(text) if len(offsets) <= tokens else max(1, offsets[tokens][0])

    def passages(self, texts: Sequence[str]) -> Vectors:
        vectors = self.load().encode_document(texts, batch_size=8, normalize_embeddings=True, show_progress_bar=False)
        return np.asarray(vectors, dtype=np.float32)

    def query(self, text: str) -> Vectors:
        vector = self.load().encode_query(text, normalize_embeddings=True, show_progress_bar=False)
        return np.asarray(vector, dtype=np.float32)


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
