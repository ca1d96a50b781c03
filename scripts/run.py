"""What `make run` does after its install: add the extras that the configuration calls for, and serve."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from gateway import Config, ConfigError
from gateway.cli.serve import PROVIDER_HELP

ROOT = Path(__file__).parents[1]


def install(extra: str) -> None:
    stamp = Path(sys.prefix) / extra
    changed = max((ROOT / name).stat().st_mtime for name in ("pyproject.toml", "constraints.txt"))
    if not any(each.exists() and each.stat().st_mtime >= changed for each in (stamp, stamp.with_name("all"))):
        print(f"Installing the `{extra}` extra.", file=sys.stderr)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        if subprocess.run([*pip, "--constraint", "constraints.txt", "--editable", f".[{extra}]"], cwd=ROOT).returncode:
            sys.exit(f"The `{extra}` extra could not be installed. {PROVIDER_HELP if extra == 'local' else ''}")
        stamp.touch()


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--config")
    try:
        config = Config.from_env(parser.parse_known_args(arguments)[0].config)
    except ConfigError as error:
        sys.exit(f"toolway: {error}")
    if config.rag.is_on:
        install("rag")
    if config.local or not config.upstreams or "--local" in arguments:
        install("local")
        arguments = [*arguments, "--local"]
    os.execv(sys.executable, [sys.executable, "-m", "gateway", "serve", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
