"""Compares the throughput and the results of `fsdet serve` under concurrent clients with those of `model.predict`.

Run it as `python -m tools.benchmark_serve MODEL IMAGES`. Both sides start from encoded images in memory.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import fsdet_ext
from fsdet_ext.compat.allocator import keep_freed_memory
from fsdet_ext.datasets.media.images import find_images


@contextmanager
def start_server(model_path: Path, device: str | None, client_count: int) -> Iterator[tuple[int, int]]:
    """Yield the server's port and process id."""
    command = [sys.executable, "-m", "fsdet_ext", "serve", str(model_path), "--port", "0"]
    command += ["--max-queue", str(client_count), *(["--device", device] if device else [])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"FSDET_TOKEN": ""}) as process:
        try:
            for line in process.stdout or ():
                if match := re.search(r"Serving .* at http://127.0.0.1:(\d+)", line):
                    yield int(match[1]), process.pid
                    return
            raise RuntimeError("The server did not start.")
        finally:
            process.terminate()


def request_results(port: int, contents: Sequence[bytes], client_count: int) -> list[Any]:
    def request_result(content: bytes) -> Any:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/predict", content)
            record = json.load(connection.getresponse())
        del record["image"]
        return record.get("detections", record)

    with ThreadPoolExecutor(client_count) as clients:
        return list(clients.map(request_result, contents))


def read_cpu_seconds(process_id: int) -> float:
    """Return the user and system time of a process, or NaN without Linux's /proc."""
    path = Path(f"/proc/{process_id}/stat")
    if not path.exists():
        return float("nan")
    fields = path.read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path, help="a directory")
    parser.add_argument("--count", type=int, default=64, help="images per round (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--device")
    args = parser.parse_args()
    keep_freed_memory()  # as the command does
    contents = [path.read_bytes() for path in islice(cycle(find_images(args.images)), args.count)]
    model = fsdet_ext.load(args.model, args.device)
    seconds: dict[str, list[float]] = {"offline": [], "served": []}
    cpu_seconds: dict[str, list[float]] = {"offline": [], "served": []}
    results = {}
    with start_server(args.model, args.device, args.clients) as (port, server_id):
        runs = {
            "offline": (model.predict, os.getpid()),
            "served": (lambda items: request_results(port, items, args.clients), server_id),
        }
        for predict, _ in runs.values():
            predict(contents[: 2 * model.batch_size])  # warm-up
        for _ in range(args.rounds):
            for name, (predict, process_id) in runs.items():
                start_time = time.perf_counter()
                start_cpu_time = read_cpu_seconds(process_id)
                results[name] = predict(contents)
                seconds[name].append(time.perf_counter() - start_time)
                cpu_seconds[name].append(read_cpu_seconds(process_id) - start_cpu_time)
    for name in seconds:
        cpu_ms = 1000 * median(cpu_seconds[name]) / len(contents)
        print(f"{name}: {len(contents) / median(seconds[name]):.2f} images/s, {cpu_ms:.1f} ms of CPU time per image")
    print(f"Throughput ratio with {args.clients} clients: {median(seconds['offline']) / median(seconds['served']):.2f}")
    equal_count = sum(offline == served for offline, served in zip(results["offline"], results["served"], strict=True))
    print(f"Identical results: {equal_count} of {len(contents)}")


if __name__ == "__main__":
    main()
