import pytest

from gateway.tools.data_analysis import DataAnalysis, DataAnalysisSettings
from gateway.toolspec import ToolContext


@pytest.fixture
def analyse(tmp_path):
    """Saves `content` in the workspace and calls the tool on it, by default for every row."""

    async def analyse(content, path="a.csv", *, sql="FROM data", max_chars=32_000, settings=None, **arguments):
        if content is not None:
            (tmp_path / path).write_bytes(content.encode() if isinstance(content, str) else content)
        tool = DataAnalysis(DataAnalysisSettings(**settings or {}))
        context = ToolContext(workspace=tmp_path, max_chars=max_chars)
        return (await tool.run({"path": path, "sql": sql, **arguments}, context)).data

    return analyse
