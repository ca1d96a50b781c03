"""What our uses of bubblewrap share, and running one of our own workers under it."""

import shutil
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from gateway.tools.process import Command

NAMESPACES = ("--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try")
LAST_MOUNTS = ("--proc", "/proc", "--dev", "/dev", "--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/")


def interpreter() -> Path:
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def library_path() -> str:
    """For `LD_LIBRARY_PATH`."""
    return str(Path(sys.base_prefix, sys.platlibdir))


def package_folders() -> dict[str, str]:
    """Where Python's packages are, by where the sandbox sees them."""
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    existing = [folder for folder in folders if Path(folder).is_dir()]
    return {f"/packages/{number}": folder for number, folder in enumerate(existing)}


def system_mounts() -> Iterator[str]:
    """Libraries only, never all of /usr or of a prefix: a project may live in /usr/src, or in /usr/local/etc."""
    prefixes = {Path(prefix).resolve() for prefix in (sys.base_prefix, sys.base_exec_prefix, "/usr")}
    libraries = {str(prefix / name) for prefix in prefixes for name in ("lib", "lib64")}
    libraries |= {"/lib", "/lib64", sysconfig.get_path("stdlib"), str(interpreter())}
    for path in [*sorted(libraries), "/usr/share/zoneinfo", "/usr/share/fonts", "/etc/ld.so.cache"]:
        yield from ("--dir", str(Path(path).parent), "--ro-bind-try", path, path)


def confined_worker(module: str, scratch: str, descriptors: list[int]) -> Command | None:
    """A module of ours, with no network, that sees Python's packages and can write only to `scratch`.

    None where bubblewrap is not installed. Whether it works there, only running it can tell.
    """
    program = shutil.which("bwrap")
    if not program:
        return None
    packages = package_folders()
    mounts = [*system_mounts(), "--ro-bind", str(Path(__file__).parents[1]), "/packages/toolway/gateway"]
    for inside, outside in packages.items():
        mounts += ["--ro-bind", outside, inside]
    mounts += ["--bind", scratch, scratch, *LAST_MOUNTS]
    return Command(
        [
            *(program, "--unshare-user-try", *NAMESPACES, "--cap-drop", "ALL", "--die-with-parent", *mounts),
            *(str(interpreter()), "-P", "-S", "-X", "utf8", "-m", module),
        ],
        {
            "PYTHONPATH": ":".join(["/packages/toolway", *packages]),
            "LD_LIBRARY_PATH": library_path(),
        },
        descriptors,
    )
