"""The stages of pipeline.yaml. Each stage is safe to rerun, because it only overwrites its own files."""

import json
import os
import re
import sys
from collections import Counter
from pathlib import Path

WORK, PARTS = Path(os.environ["WORK"]), int(os.environ["PARTS"])


def split() -> None:
    if not (WORK / "texts").is_dir():
        sys.exit(f"There is no {WORK / 'texts'}. Set WORK in pipeline.yaml to a folder that has a folder `texts`.")
    texts = sorted(path.name for path in (WORK / "texts").iterdir())
    for part in range(PARTS):
        (WORK / f"part-{part}.json").write_text(json.dumps(texts[part::PARTS]))


def count() -> None:
    part, words = os.environ["RAFTCTL_SLOT"], Counter[str]()
    for name in json.loads((WORK / f"part-{part}.json").read_text()):
        words.update(re.findall(r"\w+", (WORK / "texts" / name).read_text(encoding="utf-8").lower()))
    (WORK / f"counts-{part}.json").write_text(json.dumps(words))


def report() -> None:
    words = Counter[str]()
    for part in range(PARTS):
        words.update(json.loads((WORK / f"counts-{part}.json").read_text()))
    top = sorted(words.items(), key=lambda pair: (-pair[1], pair[0]))[: int(os.environ["TOP"])]
    Path("top.txt").write_text("".join(f"{times} {word}\n" for word, times in top), encoding="utf-8")


if __name__ == "__main__":
    {"split": split, "count": count, "report": report}[sys.argv[1]]()
