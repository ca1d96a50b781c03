"""The script that drives Monty. As a process of its own it is killed and measured just as bubblewrap is."""

import math
import os
import signal
import sys
import threading


def run(code: str, workspace: str, memory_bytes: int, write_bytes: int) -> int:
    import pydantic_monty as monty

    def show(stream: str, text: str) -> None:
        print(text, end="", file=getattr(sys, stream), flush=True)

    mount = monty.MountDir(
        host_path=workspace, virtual_path="/workspace", mode="read-write", write_bytes_limit=write_bytes
    )
    limits = monty.ResourceLimits(max_memory=memory_bytes, max_suspensions=2**31)  # each file operation is one
    with (
        monty.Monty(max_processes=1) as pool,
        pool.checkout(limits=limits, os_policy={"sleep_system_max": math.inf}) as session,
    ):
        try:
            sys.displayhook(session.feed_run(code, mount=mount, print_callback=show))
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            show("stderr", error.display().replace("<python-input-0>", "main.py"))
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
    status = run(source, sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    sys.stdout.flush()
    os._exit(status)  # Monty's threads can abort an interpreter that is shutting down
