"""The process's logs."""

import logging

from gateway.redaction import Secrets


class _Formatter(logging.Formatter):
    def __init__(self, secrets: Secrets) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        return self._secrets.redact(super().format(record))


def set_up(secrets: Secrets, level: int = logging.INFO) -> None:
    """Send logs to standard error, with the secrets masked. A second call replaces the first."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(secrets))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("toolway").setLevel(level)
