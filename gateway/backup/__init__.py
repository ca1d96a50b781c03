"""All that one machine holds, as one file: `saving` writes it beside a running server, and `restoring` puts it back.

The file is a gzipped tar. `layout` says what is in it, and where each part belongs. Both work in
`scratch` folders.
"""

from gateway.backup.layout import held_elsewhere
from gateway.backup.restoring import fail_unfinished_runs, restore
from gateway.backup.saving import save

__all__ = ["fail_unfinished_runs", "held_elsewhere", "restore", "save"]
