"""`toolway kb`. Where a running server holds the embedded index, the commands go through its routes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias, TypeVar

import typer

from gateway.cli.options import ConfigFile, Verbosity, load
from gateway.cli.text import counted, safe
from gateway.errors import ConfigError, GatewayError, NotFoundError

if TYPE_CHECKING:
    from gateway.config import Config
    from gateway.knowledge.remote import RemoteBase
    from retrieval import DocumentInfo, KnowledgeBase, Result, Status

T = TypeVar("T")
Base: TypeAlias = "KnowledgeBase | RemoteBase"
Json = Annotated[bool, typer.Option("--json", help="Print JSON, as the routes give it.")]
Into = Annotated[str, typer.Option("--collection", help="The collection.")]
Among = Annotated[list[str] | None, typer.Option("--collection", help="Only this collection. May be repeated.")]

_FILES_AT_A_TIME = 200
_FORM_BYTES = 1000
_EXCERPT_CHARS = 1200
_PROGRESS_SECONDS = 5

app = typer.Typer(help="The knowledge base.", no_args_is_help=True)


@app.command()
def add(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files, or folders of them.")],
    collection: Into = "default",
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Copy documents into the base. A file replaces all that an earlier one of its name brought."""
    settings = load(config, verbose)
    folder = settings.rag.knowledge_dir.resolve()
    added, failed = _using(settings, lambda base: _add(base, paths, collection, settings))
    if added and not settings.rag.is_on:
        with suppress(OSError):
            folder.mkdir(parents=True)
            _warn(f"Made the folder {folder}, which turns the knowledge base on when the gateway next starts.")
    if failed:
        raise typer.Exit(1)


@app.command()
def search(
    query: Annotated[list[str], typer.Argument(metavar="QUERY", help="A question, or the words to look for.")],
    top_k: Annotated[int | None, typer.Option(min=1, max=1000, help="How many documents.")] = None,
    collections: Among = None,
    as_json: Json = False,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Show the best documents, each with its best passages. With --json, they are whole."""
    from retrieval.types import whole_characters

    settings = load(config, verbose)
    text = whole_characters(" ".join(query))
    if not text.strip():
        raise typer.BadParameter("Give a question, or a few words to search for.", param_hint="QUERY")
    budget = None if as_json else _EXCERPT_CHARS * (top_k or settings.rag.top_k)
    results = _using(settings, lambda base: _search(base, text, top_k, budget, collections or None), sync=True)
    if as_json:
        _print_json({"results": results})
        return
    for number, result in enumerate(results, 1):
        _print(f"{number}. {result.title} ({result.place_in(_named(result))}), score {result.score:.2f}")
        _print("".join(f"   {line}".rstrip() + "\n" for line in result.content.split("\n")))
    if not results:
        _warn("Nothing was found.")


@app.command("list")
def list_(
    collections: Among = None,
    as_json: Json = False,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """List the documents, with tabs between id, title and size, and name the files that could not be read."""
    settings = load(config, verbose)
    documents = _using(settings, lambda base: base.documents(collections or None), sync=True)
    if as_json:
        _print_json({"documents": documents})
        return
    for document in documents:
        _print(f"{_named(document)}\t{document.title}\t{document.characters} characters")
    if not documents:
        _warn(f"There are no documents. Put files in {settings.rag.knowledge_dir}, or run `toolway kb add PATH`.")


@app.command()
def remove(
    doc_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Documents' ids, or files' names.")],
    collection: Into = "default",
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Remove documents, by id or by the name of the added file. To remove a watched one, delete its file."""
    from retrieval.types import whole_characters

    async def work(base: Base) -> None:
        for doc_id in dict.fromkeys(doc_ids):
            if not await base.remove(whole_characters(doc_id), collection):
                raise NotFoundError(f"There is no document {doc_id!r} in {collection}. See `toolway kb list`.")
            _print(f"Removed {doc_id}")

    _using(load(config, verbose), work)


@app.command("eval")
def eval_(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A labelled set in BEIR layout.")],
    language: Annotated[
        Literal["auto", "en", "multilingual"] | None, typer.Option(help="In place of rag.language.")
    ] = None,
    sample: Annotated[int, typer.Option(min=0, help="Queries that reranking is tried on; 0 skips it.")] = 50,
    keep: Annotated[Path | None, typer.Option(help="Keep the set's index here, so a rerun embeds nothing.")] = None,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Measure each way of ranking on a labelled set, in an index of its own."""
    from msgspec.structs import replace

    from gateway.knowledge import open_base
    from retrieval import KnowledgeError

    settings = load(config, verbose + 1)
    open_base(settings)  # says what to install, before an import below can fail
    from retrieval.evaluation import RECALL_AT, evaluate

    headings = ["queries", *(f"Recall@{k}" for k in RECALL_AT), "nDCG@10", "median ms"]
    rag = replace(settings.rag, language=language or settings.rag.language)
    try:
        for number, row in enumerate(evaluate(folder, rag, sample, keep)):
            if number == 0:
                _print(f"{'method':<24}" + "".join(f"{heading:>11}" for heading in headings))
            shares = "".join(f"{share:>11.3f}" for share in (*row.recall.values(), row.ndcg))
            _print(f"{row.method:<24}{row.queries:>11}{shares}{row.wall_ms:>11.0f}")
    except KnowledgeError as error:
        raise GatewayError(str(error)) from None


async def _search(
    base: Base, query: str, top_k: int | None, max_chars: int | None, collections: list[str] | None
) -> "list[Result]":
    from retrieval import KnowledgeBase

    if isinstance(base, KnowledgeBase):
        results = await base.asearch(query, top_k, collections=collections, max_chars=max_chars)
    else:
        results, note = await base.search(query, top_k, max_chars, collections)
        if note and not await _status(base):  # which says more, to a key that may read it
            _warn(note)
            return results
    if results and all(result.weak for result in results):
        _warn("Nothing matches well. These are only the nearest documents.")
    return results


def _named(document: "DocumentInfo | Result") -> str:
    from retrieval.types import shown

    return shown(document.collection, document.doc_id)


async def _add(base: Base, paths: list[Path], collection: str, config: "Config") -> tuple[int, int]:
    """How many files were added, and how many were not. One that fails does not stop the others."""
    from retrieval.types import check_collection

    check_collection(collection)
    failed: list[object] = []

    def fail(path: object, cause: object) -> None:
        failed.append(path)
        _warn(f"{path} was not added: {cause}")

    path_of: dict[str, Path] = {}
    watched = config.rag.folders.get(collection)
    for path, name in _named_files(paths, fail):
        if watched and path.parent.resolve().is_relative_to(watched.resolve()):
            _warn(f"{path} is in the watched folder, so it is indexed without being added.")
        elif path_of.setdefault(name, path) != path:
            fail(path, f"{path_of[name]} has the id {name!r} too; rename one, or add their folders")

    added = 0
    room = config.limits.upload_bytes // 2  # the rest is for the form's own text
    for files in _batches(path_of, room, fail):
        documents, unreadable = await _send(base, files, collection, config.limits.upload_bytes)
        for name, cause in unreadable.items():
            fail(path_of.get(name, name), cause)
        for name, group in groupby(documents, lambda document: document.upload or document.doc_id):
            first, *others = group
            what = f"{1 + len(others)} documents from {path_of.get(name, name)}" if others else _named(first)
            _print(f"{'Replaced' if first.replaced else 'Added'} {what}")
            added += 1
    return added, len(failed)


def _batches(
    paths: dict[str, Path], room: int, fail: Callable[[object, object], None]
) -> Iterator[list[tuple[str, bytes]]]:
    from retrieval import DocumentError
    from retrieval.folder import read

    batch: list[tuple[str, bytes]] = []
    for name, path in paths.items():
        try:
            data = read(path)
        except DocumentError as error:
            fail(path, error)
            continue
        if batch and (len(batch) == _FILES_AT_A_TIME or len(data) + sum(len(each) for _, each in batch) > room):
            yield batch
            batch = []
        batch.append((name, data))
    if batch:
        yield batch


async def _send(
    base: Base, files: list[tuple[str, bytes]], collection: str, limit: int
) -> "tuple[list[DocumentInfo], dict[str, str]]":
    from retrieval import DocumentError, KnowledgeBase
    from retrieval.loaders import load_sources

    name, data = files[0]
    try:
        if len(data) > limit - _FORM_BYTES and not isinstance(base, KnowledgeBase):
            # Too large for the server to take, though its text may not be.
            sources = await asyncio.to_thread(load_sources, name, data, collection)
            if len(sources) == 1:
                return await base.ingest([sources[0].document]), {}
        return await base.ingest_files(files, collection)
    except DocumentError as error:
        if len(files) == 1:
            return [], {name: str(error).removeprefix(f"{name}: ")}
    # A server that can read none of them gives one message for all.
    replies = [await _send(base, [file], collection, limit) for file in files]
    unreadable = {name: cause for _, causes in replies for name, cause in causes.items()}
    return [document for documents, _ in replies for document in documents], unreadable


def _named_files(paths: list[Path], fail: Callable[[object, object], None]) -> Iterator[tuple[Path, str]]:
    """A file goes by its name, and one in a folder by its path from that folder's name on."""
    from retrieval.folder import files_under, name_of

    for path in dict.fromkeys(paths):
        if not path.exists():
            fail(path, "there is no such file or folder")
        elif not path.is_dir():
            yield path, name_of(path, path.parent)
        elif files := list(files_under(path.resolve(), lambda error: fail(error.filename, error.strerror))):
            yield from ((file, name_of(file, path.resolve().parent)) for file in files)
        else:
            fail(path, "the folder has no files")


def _using(config: "Config", work: Callable[[Base], Awaitable[T]], *, sync: bool = False) -> T:
    """Do the work on the server's base, or else on our own, which with `sync` first catches up with the folder."""
    from gateway import knowledge
    from retrieval import KnowledgeBase, KnowledgeError

    if config.rag.enabled is False:
        raise ConfigError("The knowledge base is off, because rag.enabled is false.")
    log = logging.getLogger("toolway.knowledge")
    if not log.isEnabledFor(logging.INFO):
        log.setLevel(logging.ERROR)  # the status gives the same warnings, and for a server too

    async def run() -> T:
        base = knowledge.find_server(config) or knowledge.open_base(config)
        progress = asyncio.create_task(_show_progress(base))
        try:
            if sync and isinstance(base, KnowledgeBase):
                await base.sync()
            value = await work(base)
            if status := await _status(base):
                _report(status, files=sync)
            return value
        finally:
            progress.cancel()
            await base.close()

    try:
        return asyncio.run(run())
    except KnowledgeError as error:
        raise GatewayError(str(error)) from None


async def _status(base: Base) -> "Status | None":
    from retrieval import KnowledgeBase, KnowledgeError

    try:
        return base.status() if isinstance(base, KnowledgeBase) else await base.status()
    except KnowledgeError:  # a key that may search need not be an admin's
        return None


async def _show_progress(base: Base) -> None:
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        status = await _status(base)
        if status and status.total:
            embedded = counted(status.embedded, "passage")
            _warn(f"Indexing: {status.progress:.0%}, {status.done} of {status.total} done, {embedded} embedded")


def _report(status: "Status", *, files: bool) -> None:
    if files:
        for name, cause in status.unreadable.items():
            _warn(f"{name} was not indexed: {cause}")
    for warning in status.warnings:
        _warn(warning)
    if status.state != "ready":
        _warn(f"The server's indexing has failed: {status.error}" if status.error else "The server is still indexing.")


def _print_json(value: object) -> None:
    import msgspec

    _print(msgspec.json.format(msgspec.json.encode(value)).decode())


def _print(text: str, *, err: bool = False) -> None:
    typer.echo(safe(text).encode(errors="replace"), err=err)


def _warn(text: str) -> None:
    _print(text, err=True)
