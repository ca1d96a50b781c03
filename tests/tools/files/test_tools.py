import json
import os

import pytest

from gateway.tools.files import FileList, FileRead, FileWrite
from gateway.toolspec import ToolContext, ToolError

pytestmark = pytest.mark.anyio


@pytest.fixture
def call(tmp_path):
    async def call(tool, max_chars=32_000, **arguments):
        return (await tool(10_000).run(arguments, ToolContext(workspace=tmp_path, max_chars=max_chars))).data

    return call


async def pages(call, tool, **arguments):
    found = [await call(tool, max_chars=300, **arguments)]
    while "next_offset" in found[-1]:
        found.append(await call(tool, max_chars=300, offset=found[-1]["next_offset"], **arguments))
    assert len(found) > 1
    assert all(len(json.dumps(page, ensure_ascii=False)) <= 300 for page in found)
    return found


async def test_what_is_written_is_read_back_exactly(call):
    assert await call(FileWrite, path="notes/a.md", content="é\r\nb\n") == {"path": "notes/a.md", "size": 6}
    assert await call(FileRead, path="notes/a.md") == {"path": "notes/a.md", "content": "é\r\nb\n"}


async def test_long_file_comes_in_pages_that_fit_and_join_up(call, tmp_path):
    text = 'a "quoted"\tline, 中文 🙂\r\n' * 60
    (tmp_path / "long.txt").write_bytes(text.encode("utf-8-sig"))

    assert "".join(page["content"] for page in await pages(call, FileRead, path="long.txt")) == text
    with pytest.raises(ToolError, match="past its end"):
        await call(FileRead, path="long.txt", offset=len(text) + 1)


async def test_long_list_comes_in_pages(call, tmp_path):
    names = [f"{number:02}.txt" for number in range(20)]
    for name in names:
        (tmp_path / name).touch()

    assert [file["path"] for page in await pages(call, FileList) for file in page["files"]] == names


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
async def test_text_that_is_not_utf8_names_the_argument_that_reads_it(call, tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("café".encode(encoding))

    with pytest.raises(ToolError, match=r"not UTF-8.*`encoding`"):
        await call(FileRead, path="a.txt")
    assert (await call(FileRead, path="a.txt", encoding=encoding))["content"] == "café"


async def test_unknown_encoding_and_full_workspace_are_errors_for_the_model(call):
    await call(FileWrite, path="a", content="x")

    with pytest.raises(ToolError, match="no text encoding 'zlib'"):
        await call(FileRead, path="a", encoding="zlib")
    with pytest.raises(ToolError, match="quota"):
        await call(FileWrite, path="b", content="x" * 10_000)


async def test_cache_version_follows_a_change_of_the_same_size_and_time(call, tmp_path):
    async def version():
        return await FileRead(100).cache_version({"path": "a"}, ToolContext(workspace=tmp_path))

    await call(FileWrite, path="a", content="one")
    before, status = await version(), (tmp_path / "a").stat()
    assert await version() == before

    await call(FileWrite, path="a", content="two")
    os.utime(tmp_path / "a", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert await version() != before


async def test_utf16_with_a_bom_needs_no_argument(call, tmp_path):
    (tmp_path / "a.txt").write_bytes("café".encode("utf-16"))

    assert (await call(FileRead, path="a.txt"))["content"] == "café"
