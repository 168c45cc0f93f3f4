"""Whether llama.cpp answers as `zlaunch sample` does: python -m benchmarks.llama_cpp MERGED [--converter FILE]

It needs `llama-server` on the PATH, and llama.cpp's convert_hf_to_gguf.py with its packages. The model is converted in
fp32, and asked through the server's chat API, so its saved template and stop tokens count too.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import Request, urlopen

PROMPTS = ["What is the capital of Spain?", "Goodbye.", "How do I boil an egg?", "Name three colours.", "¿Qué hora es?"]
MOST_TOKENS = 48
START_SECONDS = 60


@contextmanager
def serving(gguf: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    command = ["llama-server", "--model", str(gguf), "--jinja", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(START_SECONDS):
                with suppress(OSError), urlopen(f"{address}/health"):
                    break
                time.sleep(1)
            yield address
        finally:
            server.terminate()


def served_answer(address: str, prompt: str) -> str:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": MOST_TOKENS}
    request = Request(f"{address}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]["content"].strip()


def sampled_answer(model: Path, prompt: str) -> str:
    command = [sys.executable, "-m", "zlaunch", "sample", str(model), prompt, "--max-new-tokens", str(MOST_TOKENS)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("merged", type=Path)
    parser.add_argument("--converter", default="llama.cpp/convert_hf_to_gguf.py")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        gguf = Path(scratch, "model.gguf")
        convert = [sys.executable, arguments.converter, arguments.merged, "--outtype", "f32", "--outfile", gguf]
        subprocess.run(convert, check=True)
        with serving(gguf) as address:
            served = [served_answer(address, prompt) for prompt in PROMPTS]
    sampled = [sampled_answer(arguments.merged, prompt) for prompt in PROMPTS]
    for prompt, theirs, ours in zip(PROMPTS, served, sampled, strict=True):
        print(f"{prompt}\n  llama.cpp: {theirs!r}\n  zlaunch:   {ours!r}")
    print(f"{sum(map(str.__eq__, served, sampled))} of {len(PROMPTS)} answers are the same.")


if __name__ == "__main__":
    main()
