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
MAX_CORE_MB = 200


def megabytes(venv):
    """Of all its files but bytecode."""
    files = [path for path in venv.rglob("*") if path.is_file() and not path.is_symlink()]
    return sum(path.stat().st_size for path in files if path.suffix != ".pyc") / 1e6


def check(interpreter, source, folder):
    subprocess.run([interpreter, "-m", "venv", folder / "venv"], check=True)
    python, toolway = folder / "venv/bin/python", folder / "venv/bin/toolway"
    install = [python, "-m", "pip", "install", *QUIET, "-c", ROOT / "constraints.txt"]
    empty = megabytes(folder / "venv")
    subprocess.run([*install, source], check=True)
    size = megabytes(folder / "venv") - empty
    assert size <= MAX_CORE_MB, f"the core install takes {size:.1f} MB"
    packages = subprocess.check_output([python, "-m", "pip", "list", *QUIET[1:]], text=True)
    assert "torch" not in packages, "the core install has torch"
    assert any(folder.glob("venv/lib/*/site-packages/gateway/py.typed"))

    model = ScriptedModel()
    model.will(call("calculator", expression="1234 * 5678") + call("python_exec", code="6 * 7"), say("Done."))
    provider = {"LLM_BASE_URL": model.url, "LLM_MODEL": "test-model"}
    gateway = OwnProcess(folder, env=provider, program=[toolway])
    try:
        product, answer = gateway.chat("What is 1234 * 5678?", model="agent").results
        assert product["data"] == 7006652, product
        assert "42" in str(answer["data"]), answer
        refusal = gateway.http.post("/api/tools/data_analysis", json={"arguments": {"path": "a.csv"}}).text
        assert "[data]" in refusal, refusal
        for path in ("/dashboard", "/docs", "/openapi.json", "/metrics"):
            assert gateway.http.get(path).status_code == 200, path
    finally:
        gateway.stop()
        model.close()

    (folder / "knowledge").mkdir()
    (folder / "plain.yaml").write_text("rag: {enabled: false}")
    for extra, arguments, env in (
        ("data", ["check", "--config", "plain.yaml"], {}),
        ("rag", ["kb", "list"], {}),
        ("local", ["serve", "--port", "0", "--config", "plain.yaml", "--local"], {}),
        ("otel", ["serve", "--port", "0", "--config", "plain.yaml"], {"OTEL_EXPORTER_OTLP_ENDPOINT": model.url}),
    ):
        options = {"cwd": folder, "env": clean_environment(**env), "capture_output": True, "text": True, "timeout": 60}
        done = subprocess.run([toolway, *arguments], **options)
        said = done.stdout + done.stderr
        assert f"[{extra}]" in said, f"without the {extra} extra, it says: {said}"
        assert "Traceback" not in said, said

    (folder / "knowledge").rmdir()
    subprocess.run([*install, "toolway[data]"], check=True)  # the one that is installed, with its extra
    check_data_analysis(OwnProcess(folder, env=provider, program=[toolway]))
    return size


def check_data_analysis(gateway):
    arguments = {"path": "a.csv", "sql": "SELECT 'all', sum(n) FROM data", "chart": {}, "save_as": "sum.xlsx"}
    try:
        gateway.create_session("s1")
        gateway.http.put("/api/sessions/s1/files/a.csv", content=b"n\n20\n22\n").raise_for_status()
        made = gateway.call_tool("data_analysis", arguments, session="s1")
        assert len(made["files"]) == 2, made
        saved = gateway.call_tool("data_analysis", {"path": "sum.xlsx"}, session="s1")
        assert "42" in saved["formatted"], saved
    finally:
        gateway.stop()


def main(interpreters):
    with tempfile.TemporaryDirectory() as temporary:
        subprocess.run([sys.executable, "-m", "pip", "wheel", *QUIET, "--no-deps", "-w", temporary, ROOT], check=True)
        [wheel] = Path(temporary).glob("*.whl")
        trials = [(interpreter, wheel) for interpreter in interpreters] + [(interpreters[0], f"git+{ROOT.as_uri()}")]
        for interpreter, source in trials:
            size = check(interpreter, source, Path(tempfile.mkdtemp(dir=temporary)))
            print(f"{interpreter}, from {'the wheel' if source == wheel else 'git'}: works, in {size:.1f} MB")


if __name__ == "__main__":
    main(sys.argv[1:] or [sys.executable])
