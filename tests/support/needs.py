"""What a test may need from the machine. Where it is missing the test skips with the reason; in CI it fails."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI may not skip a test")
    pytest.skip(reason)


def program(*names):
    """The path of the first of these programs that is installed."""
    return next(filter(None, map(shutil.which, names)), None) or missing(f"{names[0]} is not installed")


def module(name):
    if importlib.util.find_spec(name) is None:
        missing(f"the Python package {name} is not installed")


def shared(path):
    """A file or folder of the public data in ../shared."""
    found = ROOT.parent / "shared" / path
    return found if found.exists() else missing(f"../shared/{path} is absent")
