"""The manual's Python runs, a page at a time and from the top, against a gateway and a scripted model.

A block is only compiled, and its imports resolved, where it uses a name that the page has not defined, names a host
other than the gateway's, or would never end. docs/start/clients.md has tests of its own.
"""

import ast
import asyncio
import builtins
import inspect
import os
import re
import symtable
import sys
from types import ModuleType

import pytest

from tests.docs.pages import PAGES, blocks, name_of
from tests.support import needs
from tests.support.gateways import clean_environment
from tests.support.model import say

GATEWAY = re.compile(r"http://(localhost|127\.0\.0\.1):8000")
CANNOT_RUN = re.compile(r"://|\binput\(|uvicorn\.run\(|while True")
MODELS = re.compile(r"\bretrieval\b")


def undefined(block, namespace):
    def used(table):
        own = {each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()}
        return own.union(*map(used, table.get_children()))

    top = symtable.symtable(block.text, block.where, "exec")
    defined = {each.get_name() for each in top.get_symbols() if each.is_local()}
    return used(top) - defined - namespace.keys() - vars(builtins).keys()


def run(block, namespace, url):
    """Returns whether all of it ran."""
    source = GATEWAY.sub(url, block.text)
    code = compile(source, block.where, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if undefined(block, namespace) or CANNOT_RUN.search(GATEWAY.sub("", block.text)):
        imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
        exec(compile(ast.Module(imports, []), block.where, "exec"), namespace)
        return False
    if inspect.iscoroutine(result := eval(code, namespace)):
        asyncio.run(result)
    return True


def cases():
    for page in PAGES:
        if page.name != "clients.md" and (found := blocks(page, "python", "py")):
            heavy = any(MODELS.search(block.text) for block in found)
            yield pytest.param(page, heavy, id=name_of(page), marks=[pytest.mark.slow] if heavy else [])


@pytest.mark.parametrize(("page", "heavy"), list(cases()))
def test_the_python_of_a_page_runs(page, heavy, gateway, model, tmp_path, monkeypatch):
    if heavy:
        needs.module("sentence_transformers")
    model.always(say("Hello."))
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)
    variables = {"LLM_BASE_URL": model.url, "LLM_MODEL": "test-model"}
    for name, value in (variables | {"OPENAI_BASE_URL": f"{gateway.url}/v1", "OPENAI_API_KEY": "none"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "snippets", module := ModuleType("snippets"))

    fragments = [block.where for block in blocks(page, "python", "py") if not run(block, vars(module), gateway.url)]

    print("Only compiled:", fragments)
    assert not (fragments and page.name == "library.md"), "every block of this page is meant to run"
