"""Time and peak memory of indexing a large JSON Lines file and reading it in random order.

python benchmarks/data_json_lines.py [--megabytes 1000] [--line-bytes 200]
"""

from __future__ import annotations

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path

from data_opening import peak_megabytes

import chainer_mgpu as mgpu

READS = 20_000


def measure(path: Path) -> None:
    for step in ("index", "reopen"):
        start = time.perf_counter()
        dataset = mgpu.datasets.JsonLinesDataset(path)
        print(f"  {step}: {time.perf_counter() - start:.3f} s for {len(dataset):,} records")
    start = time.perf_counter()
    for _ in range(READS):
        dataset[random.randrange(len(dataset))]
    print(f"  random reads: {READS / (time.perf_counter() - start):,.0f} a second")
    print(f"  peak of the whole process: {peak_megabytes():.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--line-bytes", type=int, default=200)
    args = parser.parse_args()
    line = json.dumps({"label": 1, "text": "x" * (args.line_bytes - 25)}) + "\n"
    megabyte = line.encode("ascii") * (10**6 // len(line))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CHAINER_MGPU_CACHE"] = folder
        for size in (args.megabytes // 10, args.megabytes):
            path = Path(folder, f"{size}.jsonl")
            with open(path, "wb") as file:
                file.writelines([megabyte] * size)
                file.flush()
                os.fsync(file.fileno())  # or the index would wait for this file's writing
            print(f"{size:,} MB")
            measure(path)
        iterator_class, before = mgpu.PrefetchIterator, peak_megabytes()  # imports Chainer
        iterator_class(mgpu.datasets.JsonLinesDataset(path), 64, n_workers=0).next()
        print(f"  a shuffled epoch adds {peak_megabytes() - before:.0f} MB")


if __name__ == "__main__":
    main()
