"""The script that drives Monty. As a process of its own it is killed and measured just as bubblewrap is."""

import keyword
import math
import os
import re
import signal
import sys
import threading
from typing import Any


def run(code: str, workspace: str, memory_bytes: int, write_bytes: int, tools: Any) -> int:
    import pydantic_monty as monty

    def show(stream: str, text: str) -> None:
        print(text, end="", file=getattr(sys, stream), flush=True)

    os.umask(os.umask(0) | ~os.stat(workspace).st_mode & 0o077)  # noqa: PTH116 - no file is more open than it
    mount = monty.MountDir(
        host_path=workspace, virtual_path="/workspace", mode="read-write", write_bytes_limit=write_bytes
    )
    limits = monty.ResourceLimits(max_memory=memory_bytes, max_suspensions=2**31)  # each file operation is one
    # Monty must be told a module's names beforehand. Any word of the code may be a tool's, and the gateway judges that.
    names = set(re.findall(r"\b[A-Za-z]\w*", code, re.ASCII)) - {"ToolError", *keyword.kwlist}
    module = monty.ExternalModule({name: getattr(tools, name) for name in names})
    with (
        monty.Monty(max_processes=1) as pool,
        pool.checkout(
            limits=limits, os_policy={"sleep_system_max": math.inf}, external_modules={"tools": module}
        ) as session,
    ):
        try:
            session.feed_run("import tools", mount=mount)
            sys.displayhook(session.feed_run(code, mount=mount, print_callback=show))
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            show("stderr", error.display().replace("<python-input-1>", "main.py"))
        except monty.MontyError as error:
            show("stderr", str(error))
        else:
            return 0
    return 1


def die_with_gateway() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    source = bytes.fromhex(input()).decode()
    threading.Thread(target=die_with_gateway, daemon=True).start()
    client: dict[str, type] = {}
    exec(compile(sys.argv[5], "tools", "exec"), client)
    status = run(source, sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), client["Tools"](int(sys.argv[4])))
    sys.stdout.flush()
    os._exit(status)  # Monty's threads can abort an interpreter that is shutting down
