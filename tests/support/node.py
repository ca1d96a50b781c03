"""The npm packages that tests use. `npm ci` in tests/node installs them."""

import os
import subprocess

from tests.support import needs


def node_folder():
    """The folder to run Node in, so that it finds the packages."""
    needs.program("node")
    folder = needs.ROOT / "tests" / "node"
    return folder if (folder / "node_modules").is_dir() else needs.missing("`npm ci` has not been run in tests/node")


def node_program(name):
    """The path of a command that one of the packages installs."""
    path = node_folder() / "node_modules" / ".bin" / name
    return str(path) if path.exists() else needs.missing(f"{name} is not installed; run `npm ci` in tests/node")


def node_22():
    """The path of a Node of version 22 or later: the one that NODE22 names, or else the usual one."""
    program = os.environ.get("NODE22") or needs.program("node")
    major = int(subprocess.check_output([program, "-p", "parseInt(process.versions.node)"], env={}))
    return program if major >= 22 else needs.missing(f"Node is at {major}; set NODE22 to the path of Node 22 or later")
