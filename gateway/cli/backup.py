"""`toolway backup` and `toolway restore`."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.options import ConfigFile, Verbosity, load
from gateway.cli.text import counted, safe
from gateway.errors import BadRequestError

_MOST_NAMED = 5
_LONGEST_NAMED = 200
_RUNS_FAIL = "Background responses that were unfinished will fail, since they may have gone on after the backup."


def backup(
    file: Annotated[Path, typer.Argument(help="The .tar.gz file to write, or - for standard output.")],
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Write this machine's sessions, files, keys, credentials, budgets, ledger and knowledge base to one file."""
    from gateway.backup import held_elsewhere, save
    from gateway.backup.scratch import scratch_folder

    settings = load(config, verbose)
    _clean_up_when_stopped()
    if str(file) == "-":
        if sys.stdout.isatty():
            raise BadRequestError("A backup is not text. Name a file, or redirect the output.")
        saved = save(settings, sys.stdout.buffer)
    else:
        if file.is_dir() or not file.parent.is_dir():
            raise BadRequestError(f"{file} must be a file's name in a folder that exists, such as backup.tar.gz.")
        # An earlier backup of this name stays until the new one is whole.
        with scratch_folder(file.parent) as scratch:
            draft = scratch / "draft"
            draft.touch(0o600)
            with draft.open("wb") as output:
                saved = save(settings, output, scratch)
                output.flush()
                os.fsync(output.fileno())
            draft.replace(file)
    _say(f"Backed up {counted(saved.files, 'file')}.", *held_elsewhere(settings))
    if saved.left_out:
        named = ", ".join(_shortened(path) for path in saved.left_out[:_MOST_NAMED])
        _say(f"Left out {len(saved.left_out)} that are links, special files, unreadable or too deep, such as: {named}")


def restore(
    file: Annotated[typer.FileBinaryRead | None, typer.Argument(help="A backup, or - for standard input.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Move the present data aside, in place of refusing.")
    ] = False,
    runs_only: Annotated[
        bool,
        typer.Option(
            "--runs-only", help="Take no file, and only fail the unfinished responses of a store that you put back."
        ),
    ] = False,
    config: ConfigFile = None,
    verbose: Verbosity = 0,
) -> None:
    """Put a backup into the configuration's folders, which no server may be using. A damaged one changes nothing."""
    from gateway import backup

    settings = load(config, verbose)
    if runs_only == (file is not None):
        raise BadRequestError("Name a backup, or else give --runs-only.")
    if file is None:
        backup.fail_unfinished_runs(settings)
        _say(_RUNS_FAIL)
        return
    _clean_up_when_stopped()
    # A buffered read goes on waiting for a quiet pipe after a signal has come.
    with open(file.fileno(), "rb", buffering=0, closefd=False) as unbuffered:
        restored = backup.restore(settings, unbuffered, replace=replace)
    _say(
        f"Restored {counted(restored.files, 'file')}, as of {restored.created_at:%Y-%m-%d %H:%M} UTC. "
        "Check the keys: a revocation since then holds only where the replaced data recorded it.",
        _RUNS_FAIL,
        *(f"What was there before is in {folder}." for folder in restored.set_aside),
        *backup.held_elsewhere(settings),
    )
    for folder in sorted(restored.kept_documents):
        _say(f"{folder} has files, and was left as it is.")
    for name in sorted(restored.unplaced):
        _say(
            f"The folder of the collection {name} was not restored. Set rag.collections.{name}.dir, and restore again."
        )


def _clean_up_when_stopped() -> None:
    """By default these signals end the process at once, with its scratch folders still there."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def _shortened(path: Path) -> str:
    text = str(path)
    if len(text) > _LONGEST_NAMED:
        return f"{text[:_LONGEST_NAMED]}…"
    return text


def _say(*lines: str) -> None:
    """Standard output may be carrying the backup."""
    for line in lines:
        print(safe(line), file=sys.stderr)
