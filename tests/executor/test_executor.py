"""The executor on its own, with no gateway around it."""

import pytest

from gateway import Policy, ToolExecutor, ToolRegistry, tool


@pytest.mark.anyio
async def test_an_executor_needs_only_a_registry():
    @tool(cache=True)
    async def double(x: int) -> int:
        return 2 * x

    registry = ToolRegistry()
    registry.add(double)
    executor = ToolExecutor(registry)

    calls = [await executor.call(Policy(), "double", {"x": "6"}) for _ in range(2)]

    assert [(each.result.data, each.metadata.cached) for each in calls] == [(12, False), (12, True)]
