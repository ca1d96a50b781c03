"""Install the core from a wheel and from a git URL, into clean venvs outside the checkout, and use it there.

    python -m scripts.check_install PYTHON...

The first interpreter gets both; the others get the wheel. The git URL installs the last commit.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.gateways import OwnProcess, clean_environment
from tests.support.model import ScriptedModel, call, say
from tests.support.needs import ROOT

QUIET = ["--quiet", "--disable-pip-version-check"]


def check(interpreter, source, folder):
    subprocess.run([interpreter, "-m", "venv", folder / "venv"], check=True)
    python, toolway = folder / "venv/bin/python", folder / "venv/bin/toolway"
    subprocess.run([python, "-m", "pip", "install", *QUIET, "-c", ROOT / "constraints.txt", source], check=True)
    packages = subprocess.check_output([python, "-m", "pip", "list", *QUIET[1:]], text=True)
    assert "torch" not in packages, "the core install has torch"
    assert any(folder.glob("venv/lib/*/site-packages/gateway/py.typed"))

    model = ScriptedModel()
    model.will(call("calculator", expression="1234 * 5678") + call("python_exec", code="6 * 7"), say("Done."))
    gateway = OwnProcess(folder, env={"LLM_BASE_URL": model.url, "LLM_MODEL": "test-model"}, program=[toolway])
    try:
        product, answer = gateway.chat("What is 1234 * 5678?", model="agent").results
        assert product["data"] == 7006652, product
        assert "42" in str(answer["data"]), answer
        gateway.create_session("s1")
        gateway.http.put("/api/sessions/s1/files/a.csv", content=b"n\n20\n22\n").raise_for_status()
        total = gateway.call_tool("data_analysis", {"path": "a.csv", "sql": "SELECT sum(n) FROM data"}, session="s1")
        assert "42" in total["formatted"], total
        for path in ("/dashboard", "/docs", "/openapi.json", "/metrics"):
            assert gateway.http.get(path).status_code == 200, path
    finally:
        gateway.stop()
        model.close()

    (folder / "knowledge").mkdir()
    (folder / "plain.yaml").write_text("rag: {enabled: false}")
    for extra, arguments, env in (
        ("rag", ["kb", "list"], {}),
        ("local", ["serve", "--port", "0", "--config", "plain.yaml", "--local"], {}),
        ("otel", ["serve", "--port", "0", "--config", "plain.yaml"], {"OTEL_EXPORTER_OTLP_ENDPOINT": model.url}),
    ):
        options = {"cwd": folder, "env": clean_environment(**env), "capture_output": True, "text": True, "timeout": 60}
        said = subprocess.run([toolway, *arguments], **options).stderr
        assert f"[{extra}]" in said, f"without the {extra} extra, it says: {said}"
        assert "Traceback" not in said, said


def main(interpreters):
    with tempfile.TemporaryDirectory() as temporary:
        subprocess.run([sys.executable, "-m", "pip", "wheel", *QUIET, "--no-deps", "-w", temporary, ROOT], check=True)
        [wheel] = Path(temporary).glob("*.whl")
        trials = [(interpreter, wheel) for interpreter in interpreters] + [(interpreters[0], f"git+{ROOT.as_uri()}")]
        for interpreter, source in trials:
            check(interpreter, source, Path(tempfile.mkdtemp(dir=temporary)))
            print(f"{interpreter}, from {'the wheel' if source == wheel else 'git'}: works")


if __name__ == "__main__":
    main(sys.argv[1:] or [sys.executable])
