"""What a backup holds: its manifest first, and then the files of the gateway's folders."""

import os
from datetime import datetime
from pathlib import Path

from msgspec import Struct

from gateway.config import Config

VERSION = 2
"""Version 1 had no folders of collections."""
MANIFEST = "toolway-backup.json"

DATABASES = ("sessions.db", "ledger.db")
SECRET_KEY = "secret.key"
INDEX = "knowledge"
DATA = (*DATABASES, SECRET_KEY, INDEX)
"""What is taken from `data_dir`. Its other files are locks, spare room and downloaded models."""

COLLECTION_PREFIX = "collection-"

SCRATCH_PREFIX = ".toolway-scratch-"
REPLACED_PREFIX = ".toolway-replaced-"

OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
"""A path may be too long for the system, so each folder is opened from the one above it."""


class Manifest(Struct):
    version: int
    created_at: datetime


def folders(config: Config) -> dict[str, Path]:
    """By their names in the backup."""
    named = {"data": config.data_dir, "workspaces": config.workspaces, "documents": config.rag.knowledge_dir}
    for name, collection in config.rag.collections.items():
        named[COLLECTION_PREFIX + name] = collection.dir
    return {name: folder.resolve() for name, folder in named.items()}


def holds_documents(name: str) -> bool:
    return name == "documents" or name.startswith(COLLECTION_PREFIX)


def is_own(path: Path) -> bool:
    """Whether a backup or a restore made it, if it is at the top of one of the folders."""
    return path.name.startswith((SCRATCH_PREFIX, REPLACED_PREFIX)) and path.is_dir()


def held_elsewhere(config: Config) -> list[str]:
    """What this configuration keeps where a backup does not reach."""
    notes = []
    if config.redis_url:
        notes.append("Sessions, keys, credentials and budgets are in Redis, which needs a backup of its own.")
    elif config.sessions.store == "memory":
        notes.append("Sessions, keys, credentials and budgets are only in memory, since sessions.store is memory.")
    if config.ledger.url:
        notes.append("The ledger is in PostgreSQL, which needs a backup of its own.")
    if config.rag.qdrant_url:
        notes.append("The knowledge base's index is in Qdrant, which needs a backup of its own.")
    if config.secret_key:
        notes.append("Keep secret_key (TOOLWAY_SECRET_KEY) yourself: users' credentials cannot be read without it.")
    return notes
