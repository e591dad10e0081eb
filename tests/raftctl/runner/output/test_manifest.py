"""A manifest selects the same files as the patterns do, and reads only the paths that could match."""

import os
from random import Random

import pytest

from raftctl.runner.output import manifest as manifests
from raftctl.runner.output.results import matches
from statemachine.protocol.requests.inputs import ResultFile


def manifest_of(paths):
    files = [ResultFile(path, 0, "", False) for path in sorted(set(map(os.fsencode, paths)))]
    return manifests.Manifest(manifests.FORMAT, files, None)


def test_a_selection_agrees_with_matching_every_path():
    random, names = Random(1), ["a", "ab", "a.b", "b", "é", "\udcff"]

    def path(choices):
        return "/".join(random.choices(choices, k=random.randint(1, 3)))

    manifest = manifest_of(path(names) for _ in range(80))
    for _ in range(200):
        patterns = [path([*names, "*", "**", "a*", "?", "[ab]"]) for _ in range(random.randint(1, 3))]
        start = random.choice([0, 20])
        paths = enumerate(os.fsdecode(file.path) for file in manifest.files)
        expected = [at for at, each in paths if at >= start and any(matches(pattern, each) for pattern in patterns)]
        assert list(manifest.select(patterns, start)) == expected, patterns


def test_picking_one_file_examines_no_other(monkeypatch):
    manifest, examined = manifest_of(f"raw/{slot}.json" for slot in range(5000)), []
    monkeypatch.setattr(manifests, "matches", lambda _, path: examined.append(path) or True)

    assert len(list(manifest.select(["raw/12.json"], 0))) == len(examined) == 1


def test_a_damaged_manifest_is_not_taken_for_a_missing_one(tmp_path):
    assert manifests.read(tmp_path) is None
    manifests.write(tmp_path, manifest_of(["a"]))
    assert manifests.read(tmp_path) == manifest_of(["a"])
    os.truncate(tmp_path / "manifest", 10)

    with pytest.raises(ValueError, match="damaged"):
        manifests.read(tmp_path)
