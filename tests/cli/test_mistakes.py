"""The command as a newcomer types it."""

from importlib.metadata import version

import pytest

from tests.support.gateways import toolway
from tests.support.model import say

slow = pytest.mark.slow


def test_version(tmp_path):
    assert toolway("--version", cwd=tmp_path).stdout == f"toolway {version('toolway')}\n"


def test_config_and_verbosity_may_come_before_the_subcommand(project, model, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    project(tools={"python_exec": {"sandbox": "monty"}})
    model.will(say("Hello."))

    done = toolway("--config", "../toolway.yaml", "-v", "run", "Hi", cwd=tmp_path / "elsewhere")

    assert done.stdout == "Hello.\n"
    assert "python_exec runs in monty" in done.stderr


@slow
def test_the_most_verbose_logs_hold_no_secret(project, model):
    model.will(say("Hello."))

    done = toolway("-v", "run", "Hi", "-vv", cwd=project())

    assert done.stdout == "Hello.\n"
    assert "Model call" in done.stderr
    assert "upstream-secret" not in done.stderr


@pytest.mark.parametrize(
    "command", [["run", "Hi"], pytest.param(["chat"], marks=slow), pytest.param(["check"], marks=slow)]
)
def test_with_nothing_configured_it_says_how_to_get_a_model(tmp_path, command):
    done = toolway(*command, cwd=tmp_path, input="")

    assert done.returncode != 0
    assert all(way in done.stdout + done.stderr for way in ("LLM_BASE_URL", "Ollama", "--local"))


@pytest.mark.parametrize(
    ("arguments", "settings", "status", "message"),
    [
        (["run", " "], {}, 2, "It is empty"),
        (["run", "Hi", "--workspace", "absent"], {}, 2, "absent is not a folder"),
        (["check"], {"upstream": {"api_kye": "x"}}, 2, "api_kye"),
        pytest.param(["run"], {}, 2, "TASK", marks=slow),
        pytest.param(["run", "Hi", "--config", "absent.yaml"], {}, 2, "absent.yaml cannot be read", marks=slow),
        pytest.param(["run", "Hi", "--config", "."], {}, 2, "cannot be read", marks=slow),
        pytest.param(["run", "Hi", "--tools", "calc"], {}, 2, "There are: calculator", marks=slow),
        pytest.param(["run", "caf\udce9"], {}, 1, "not UTF-8", marks=slow),
        pytest.param(["run", "Hi", "--session", "\udce9"], {}, 1, "session", marks=slow),
        pytest.param(["run", "Hi", "--session", "x" * 999], {}, 1, "session", marks=slow),
        pytest.param(["run", "Hi"], {"upstream": {"default_model": None}}, 1, "LLM_MODEL", marks=slow),
        pytest.param(["run", "Hi"], {"data_dir": "shop.py"}, 2, "shop.py", marks=slow),
        pytest.param(["chat"], {"plugins": ["absent.py"]}, 2, "absent.py does not exist", marks=slow),
    ],
)
def test_a_mistake_gets_a_message_that_names_it(project, arguments, settings, status, message):
    done = toolway(*arguments, cwd=project(**settings), input="")

    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert message in done.stderr
    assert "Traceback" not in done.stderr
