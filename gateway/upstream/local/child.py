"""The child process: `python -m gateway.upstream.local.child fetch|serve`.

It reads its settings as a line of JSON, and answers with a line holding a JSON string: the cause of a failure, or an
empty one. It lives until its input closes, which happens however the gateway ends.
"""

import fcntl
import json
import os
import sys
import threading
from pathlib import Path

REPOSITORY = "HuggingFaceTB/SmolLM2-360M-Instruct"
REVISION = "a10cc1512eabd3dde888204e902eca88bddb4951"
MAX_REPLY_TOKENS = 512
"""A model this small can repeat itself for ever."""


def fetch(file: str) -> None:
    from huggingface_hub import hf_hub_download

    from gateway.upstream.local.convert import convert

    target = Path(file)
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():  # another gateway made it while this one waited
            return
        print(f"Downloading {REPOSITORY} (724 MB), once.", file=sys.stderr)
        config, tokenizer, weights = (
            Path(hf_hub_download(REPOSITORY, name, revision=REVISION))
            for name in ("config.json", "tokenizer.json", "model.safetensors")
        )
        print(f"Converting it into {target}", file=sys.stderr)
        partial = target.with_suffix(".partial")
        try:
            convert(config, tokenizer, weights, partial)
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def serve(file: str, name: str, context_tokens: int, port: int, key: str) -> object:
    import xllamacpp  # type: ignore[import-untyped]

    params = xllamacpp.CommonParams()
    params.model.path = file
    params.model_alias = {name}
    params.hostnames = ["127.0.0.1"]
    params.port = port
    params.api_keys = [key]
    params.ui = params.endpoint_slots = False
    params.n_ctx = context_tokens
    params.n_predict = MAX_REPLY_TOKENS
    params.cache_ram_mib = 256
    params.sampling.temp = 0.0
    params.use_jinja = True
    params.chat_template = Path(__file__).with_name("chat.jinja").read_text(encoding="utf-8")
    # llama.cpp's threads spin while they wait for each other, so taking every core of a busy machine is far slower.
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = min(max((os.cpu_count() or 1) // 2, 1), 4)
    params.verbosity = 1  # errors only
    return xllamacpp.Server(params)


def exit_with_the_gateway() -> None:
    sys.stdin.read()
    os._exit(0)


def main() -> None:
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not be taken for the report
    settings = json.loads(sys.stdin.readline())
    watcher = threading.Thread(target=exit_with_the_gateway)
    watcher.start()
    try:
        if sys.argv[1] == "fetch":
            fetch(**settings)
        else:
            _server = serve(**settings)  # it serves for as long as it is referred to
        cause = ""
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:2000]
    print(json.dumps(cause), file=reports, flush=True)
    watcher.join()


if __name__ == "__main__":
    main()
