"""Images in OCI layouts and Docker archives, sound and damaged."""

import contextlib
import gzip
import io
import json
import lzma
import random
import tarfile
from hashlib import sha256

import pytest
from hypothesis import given, settings, strategies as st

import statemachine as sm
from statemachine.client.oci import archive, types as oci
from statemachine.model.containers.image_names import Reference
from tests.fuzzing import damaged, flipped


def digest(data):
    return f"sha256:{sha256(data).hexdigest()}"


def place(data):
    return f"blobs/{digest(data).replace(':', '/')}"


def encode(document):
    return json.dumps(document).encode()


def describe(kind, data):
    return {"mediaType": kind, "digest": digest(data), "size": len(data)}


def config_of(layer):
    return encode({"architecture": "amd64", "rootfs": {"diff_ids": [digest(layer)]}})


def layout(*tags):
    """Each image has one layer, which holds its tag."""
    files, listed = {}, []
    for tag in tags:
        layer, config = gzip.compress(tag.encode(), mtime=0), config_of(tag.encode())
        named = {"config": describe(oci.CONFIG, config), "layers": [describe(oci.GZIP_LAYER, layer)]}
        manifest = encode({"schemaVersion": 2} | named)
        files |= {place(data): data for data in (layer, config, manifest)}
        listed.append(describe(oci.MANIFEST, manifest) | {"annotations": {"org.opencontainers.image.ref.name": tag}})
    return files | {"index.json": encode({"schemaVersion": 2, "manifests": listed})}


def saved(*tags):
    files = {f"{tag}/layer.tar": tag.encode() for tag in tags} | {
        f"{tag}.json": config_of(tag.encode()) for tag in tags
    }
    listed = [{"Config": f"{tag}.json", "RepoTags": [f"web:{tag}"], "Layers": [f"{tag}/layer.tar"]} for tag in tags]
    return files | {"manifest.json": encode(listed)}


def tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            (member := tarfile.TarInfo(f"./{name}")).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def parts_of(path, tag="1"):
    with archive.reading(path, Reference.parse(f"cluster.local/web:{tag}")) as parts:
        found = [(part.descriptor, part.content.read()) for part in parts]
    assert all((each.digest, each.size) == (digest(data), len(data)) for each, data in found)
    return {each.media_type: data for each, data in found}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("archives") / "image.tar"

    def read(data, tag="1"):
        path.write_bytes(data)
        return parts_of(path, tag)

    return read


@pytest.fixture
def folder(tmp_path):
    for name, data in layout("1").items():
        (tmp_path / "oci" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "oci" / name).write_bytes(data)
    return tmp_path / "oci"


both_forms = pytest.mark.parametrize("form", [layout, saved])


@both_forms
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_only_image_is_read_whatever_its_tag_with_its_manifest_last(read, form, pack):
    parts = read(pack(tar(form("other"))))

    assert list(parts)[-1] == oci.MANIFEST
    assert gzip.decompress(parts[oci.GZIP_LAYER]) == b"other"
    assert json.loads(parts[oci.MANIFEST])["layers"][0]["digest"] == digest(parts[oci.GZIP_LAYER])


@both_forms
def test_of_several_images_the_tag_picks_one(read, form):
    assert gzip.decompress(read(tar(form("1", "2", "12")), "2")[oci.GZIP_LAYER]) == b"2"
    with pytest.raises(sm.Invalid, match=r"it holds 2 images .* the tag 3"):
        read(tar(form("1", "2")), "3")


def test_a_directory_is_read_as_its_tar_is(read, folder):
    assert parts_of(folder) == read(tar(layout("1")))


def test_a_link_out_of_a_directory_is_not_followed(folder, tmp_path):
    (folder / "index.json").symlink_to((folder / "index.json").rename(tmp_path / "outside"))

    with pytest.raises(sm.Invalid, match="it has no index"):
        parts_of(folder)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a tar file"),
        (tar(layout("1"))[:520], "cut short"),
        (gzip.compress(tar(saved("1")))[:200], "cut short"),
        (
            flipped(lzma.compress(tar({"large": random.Random(0).randbytes(200_000)} | saved("1")), preset=0), -40),
            "damaged",
        ),
        (tar({"README": b"hello"}), "it has no index.json"),
        (tar(layout("1") | {place(config_of(b"1")): b"{}"}), "does not match its digest"),
        (tar(saved("1") | {"1/layer.tar": b"2"}), "does not match its digest"),
        (tar(saved("1") | {"1.json": encode({"rootfs": {"diff_ids": []}})}), "its layers are not those"),
        (tar({"manifest.json": b" " * (oci.MAX_DOCUMENT + 1)}), "limit of 4 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_archive_is_refused_with_the_cause(read, data, cause):
    with pytest.raises(sm.Invalid, match=cause):
        read(data)


@both_forms
@settings(max_examples=100)
@given(data=st.data())
def test_whatever_the_damage_an_archive_is_read_or_refused(read, form, data):
    files = form("1", "2")
    name = data.draw(st.sampled_from(sorted(files)))
    inside = damaged(files[name]).map(lambda content: tar(files | {name: content}))
    archive = data.draw(inside | damaged(tar(files), gzip.compress(tar(files), mtime=0)))

    with contextlib.suppress(sm.Invalid):
        read(archive)


def saved_for_platforms(*architectures, nested=True, left_out=()):
    """Return what Docker's containerd store saves: both formats, with only the first platform in `manifest.json`."""
    files = layout(*architectures)
    names = {"annotations": {"io.containerd.image.name": "docker.io/library/web:1"}}
    listed = [
        each | {"platform": {"os": "linux", "architecture": name, "os.version": "kept"}} | names
        for name, each in zip(architectures, json.loads(files["index.json"])["manifests"], strict=True)
    ]
    index = encode({"schemaVersion": 2, "manifests": listed})
    files[place(index)] = index
    files["index.json"] = encode({"schemaVersion": 2, "manifests": [describe(oci.INDEX, index)]}) if nested else index
    first = architectures[0].encode()
    entry = {"Config": place(config_of(first)), "Layers": [place(gzip.compress(first, mtime=0))]}
    for name in left_out:
        del files[place(gzip.compress(name.encode(), mtime=0))]
    return files | {"manifest.json": encode([entry])}


def platforms_in(parts):
    return [each["platform"] for each in json.loads(parts[oci.INDEX])["manifests"]]


@pytest.mark.parametrize("nested", [True, False])
def test_every_platform_of_a_docker_archive_is_read_with_the_index_last(read, nested):
    parts = read(tar(saved_for_platforms("arm64", "amd64", nested=nested)))

    assert list(parts)[-1] == oci.INDEX
    assert [each["architecture"] for each in platforms_in(parts)] == ["arm64", "amd64"]


def test_a_complete_index_keeps_its_digest(read):
    files = saved_for_platforms("arm64", "amd64")

    assert place(read(tar(files))[oci.INDEX]) in files


def test_a_platform_that_is_listed_but_not_saved_is_left_out(read):
    parts = read(tar(saved_for_platforms("arm64", "amd64", "s390x", left_out=["amd64"])))

    assert platforms_in(parts) == [{"os": "linux", "architecture": n, "os.version": "kept"} for n in ("arm64", "s390x")]
    with pytest.raises(sm.Invalid, match="none of the platforms"):
        read(tar(saved_for_platforms("arm64", left_out=["arm64"])))


def test_an_image_that_is_saved_under_two_tags_is_one_image(read):
    files = layout("1")
    [entry] = json.loads(files["index.json"])["manifests"]
    listed = [entry | {"annotations": {"org.opencontainers.image.ref.name": tag}} for tag in ("a", "b")]

    assert read(tar(files | {"index.json": encode({"schemaVersion": 2, "manifests": listed})})) == read(tar(files))


@pytest.mark.parametrize("index", [b'{"schemaVersion": 2, "manifests": null}', b"{"])
def test_a_docker_archive_is_read_although_its_index_is_unusable(read, index):
    assert read(tar(saved("1") | {"index.json": index})) == read(tar(saved("1")))
