"""What runs inside bubblewrap: it gives up root, sets the limits, and only then reads the code.

It is handed to the interpreter as text, and can import nothing of Toolway's.
"""

import os
import resource
import sys


def confine(user: int, memory_bytes: int, processes: int, file_bytes: int) -> None:
    if os.geteuid() == 0:
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    for limit, value in [
        (resource.RLIMIT_AS, memory_bytes),
        (resource.RLIMIT_NPROC, processes),
        (resource.RLIMIT_FSIZE, file_bytes),
        (resource.RLIMIT_NOFILE, 256),
        (resource.RLIMIT_CORE, 0),
    ]:
        resource.setrlimit(limit, (value, value))
    os.nice(5)
    os.chdir("/workspace")
    os.umask(os.umask(0) | ~os.stat(".").st_mode & 0o077)  # noqa: PTH116 - no file is more open than the workspace


def run(code: str, line: int, client: str) -> None:
    import ast
    import site

    site.setquit()
    main = sys.modules["__main__"] = type(sys)("__main__")
    if "tools" in code:  # other code need not wait for the client's imports
        loaded: dict[str, type] = {}
        exec(compile(client, "tools", "exec"), loaded)
        vars(main)["tools"] = tools = loaded["Tools"](line)
        if not os.path.exists("tools.py"):  # noqa: PTH110 - importing pathlib would slow every start
            sys.modules["tools"] = tools
    try:
        tree = ast.parse(code, "main.py")
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, "main.py", "exec"), vars(main))
        if last:
            exec(compile(ast.Interactive([last]), "main.py", "single"), vars(main))
    except Exception as error:
        import linecache
        import traceback

        linecache.cache["main.py"] = (len(code), None, code.splitlines(keepends=True), "main.py")
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)


if __name__ == "__main__":
    confine(*map(int, sys.argv[1:5]))
    tool_line = int(sys.argv[5])
    client_source = sys.argv[6]
    sys.path += [*sys.argv[7:], "/workspace"]
    sys.argv = ["main.py"]
    source = bytes.fromhex(input()).decode()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if source:
        run(source, tool_line, client_source)
