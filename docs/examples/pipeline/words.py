"""The stages of pipeline.yaml. Each stage is safe to run again, because it only writes in its task's own directory."""

import json
import os
import re
import sys
from collections import Counter
from pathlib import Path


def fetch() -> None:
    if not Path("texts").is_dir():
        sys.exit("There is no folder `texts` here. Run the stages with `raftctl apply -f pipeline.yaml`.")
    lines = [line for text in sorted(Path("texts").iterdir()) for line in text.read_text(encoding="utf-8").splitlines()]
    shards = int(os.environ["SHARDS"])
    Path("raw").mkdir()
    for shard in range(shards):
        Path(f"raw/{shard}.json").write_text(json.dumps(lines[shard::shards]))


def transform() -> None:
    lines = json.loads(Path(f"inputs/fetch/0/raw/{os.environ['RAFTCTL_SLOT']}.json").read_text())
    words = Counter(word for line in lines for word in re.findall(r"\w+", line.lower()))
    Path("counts.json").write_text(json.dumps(words))


def merge() -> None:
    words = Counter[str]()
    for counts in Path("inputs/transform").glob("*/counts.json"):
        words.update(json.loads(counts.read_text()))
    Path("total.json").write_text(json.dumps(words))


def report() -> None:
    words = json.loads(Path("inputs/merge/0/total.json").read_text())
    top = sorted(words.items(), key=lambda pair: (-pair[1], pair[0]))[: int(os.environ["TOP"])]
    Path("top.txt").write_text("".join(f"{times} {word}\n" for word, times in top), encoding="utf-8")


if __name__ == "__main__":
    {"fetch": fetch, "transform": transform, "merge": merge, "report": report}[sys.argv[1]]()
