import pytest

from retrieval import KnowledgeBase, Settings
from tests.support import needs


@pytest.fixture(autouse=True)
def rag_extra():
    needs.module("sentence_transformers")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "knowledge").mkdir()
    return tmp_path / "knowledge"


@pytest.fixture
async def open_base(tmp_path, folder):
    """Opens a base on this test's folder and index, with the real default embedder."""
    opened = []

    def open_base(*, path=tmp_path / "index", rewriter=None, **settings):
        opened.append(KnowledgeBase(Settings(knowledge_dir=folder, **settings), path, rewriter))
        return opened[-1]

    yield open_base
    for kb in opened:
        await kb.close()


@pytest.fixture
def kb(open_base):
    return open_base()
