"""`TOOLWAY_SECRET_KEY`, under which users' credentials are encrypted and links are signed."""

import hmac
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from gateway import private
from gateway.common.lazy import lazy
from gateway.errors import UnavailableError


class SecretKey:
    def __init__(self, configured: str | None, file: Path) -> None:
        """Without a key of the operator's, one is made in `file` when it is first needed."""
        self._configured = configured
        self._file = file

    def keys_for(self, purpose: str) -> list[bytes]:
        """The key to use, and then any earlier ones that are still accepted."""
        return [hmac.digest(each.encode(), purpose.encode(), "sha256") for each in self._secrets]

    @lazy
    def _secrets(self) -> list[str]:
        try:
            text = self._configured or self._generated()
        except OSError as error:
            problem = f"The secret key cannot be kept in data_dir ({error.strerror}). Set TOOLWAY_SECRET_KEY."
            raise UnavailableError(problem) from None
        return [each.strip() for each in text.split(",")]

    def _generated(self) -> str:
        if not self._file.exists():
            private.make_folder(self._file.parent)
            with tempfile.NamedTemporaryFile("w", dir=self._file.parent) as draft:  # which only its owner may read
                draft.write(secrets.token_hex(32))
                draft.flush()
                os.fsync(draft.fileno())
                with suppress(FileExistsError):  # of several workers, the first one's key counts
                    os.link(draft.name, self._file)
        return self._file.read_text()
