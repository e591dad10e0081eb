"""Volumes on this machine. It all blocks, may be repeated, and raises `OSError` with the cause.

A volume is made under another name, so one that is there is whole.
"""

import contextlib
import errno
import os
import shutil
import subprocess
from pathlib import Path

from raftctl.runner.disks import loop
from raftctl.runner.linux import mounts
from raftctl.runner.supervisor import usage
from raftctl.runner.task_directory import LaunchUser, remove_tree
from statemachine.model.disks.records import DiskSpec
from statemachine.model.jobs.why import format_size
from statemachine.runtime import files

MOUNTS = Path("/run/raftctl/disks")
"""Outside the data directory, which other users can't pass through."""
IMAGE = "image"


class Volumes:
    def __init__(self, root: Path) -> None:
        self._root = root

    def path(self, volume: str) -> Path:
        """A directory: what a dir disk holds, or else the image of a block disk."""
        return self._root / volume

    def create(self, volume: str, shape: DiskSpec) -> None:
        if not self.is_committed(volume):
            draft = self.begin(volume, shape.size)
            if shape.kind == "block":
                reserve(draft / IMAGE, shape.size)
                _format(draft / IMAGE)
            self.commit(volume)

    def begin(self, volume: str, size: int) -> Path:
        """An empty draft, with room for `size`."""
        self._root.mkdir(mode=0o700, exist_ok=True)
        files.sync_directory(self._root.parent)
        self.discard_draft(volume)
        total, _, free = shutil.disk_usage(self._root)
        if size > (room := max(0, free - usage.Level(usage.BYTES, free, total).low)):  # Or it could start no task.
            raise OSError(errno.ENOSPC, f"it takes {format_size(size)}, and there is room for {format_size(room)}")
        (draft := self._draft(volume)).mkdir(mode=0o755)
        return draft

    def commit(self, volume: str) -> None:
        self._draft(volume).rename(self.path(volume))
        files.sync_directory(self._root)

    def is_committed(self, volume: str) -> bool:
        """If so, it is durable, even if a commit was cut short after its rename."""
        if is_there := self.path(volume).exists():
            files.sync_directory(self._root)
        return is_there

    def discard_draft(self, volume: str) -> None:
        remove_tree(self._draft(volume))

    def delete(self, volume: str) -> None:
        self.unmount(volume)
        self.discard_draft(volume)
        top = Path(os.path.realpath(self.path(volume)))
        if inner := next((point for point in _mount_points() if point.is_relative_to(top)), None):
            raise OSError(errno.EBUSY, "something is mounted in it, and would be emptied too", inner)
        remove_tree(self.path(volume))

    def mount(self, volume: str, shape: DiskSpec, user: LaunchUser | None) -> Path:
        """Where a task finds it. Its top is handed to the task's `user`, if that is another than the daemon's."""
        path, point = self.require(volume), MOUNTS / volume
        if shape.kind == "dir" and user is None:
            return path
        if os.geteuid():
            raise PermissionError(errno.EPERM, "only a daemon that runs as root can mount it")
        if not _is_mounted(point):
            for folder in (MOUNTS.parent, MOUNTS):
                folder.mkdir(exist_ok=True)
                folder.chmod(0o711)
            point.mkdir(mode=0, exist_ok=True)
            try:
                _mount_image(path / IMAGE, point) if shape.kind == "block" else _bind(path, point)
            except OSError:
                point.rmdir()
                raise
        if user:
            os.chown(point, user.uid, user.gid)
        if user or shape.kind == "block":  # No private directory is above it now.
            point.chmod(point.stat().st_mode & 0o7770)
        return point

    def unmount(self, volume: str) -> None:
        point = MOUNTS / volume
        if not os.geteuid() and point.exists():
            if _is_mounted(point):
                mounts.unmount(str(point))
            point.rmdir()  # This also ends the copies of the mount in other namespaces.
        if volume.endswith(".block") and (image := self.path(volume) / IMAGE).exists():
            with loop.exclusively(image) as descriptor:
                os.fsync(descriptor)

    def unmount_all(self) -> None:
        """For a node whose tasks have all ended, and whose daemon may never run again."""
        for path in self._root.glob("[!.]*"):
            with contextlib.suppress(OSError):
                self.unmount(path.name)

    def require(self, volume: str) -> Path:
        """One that has gone is never made again: its job would start on an empty disk."""
        if not (path := self.path(volume)).is_dir():
            raise FileNotFoundError(errno.ENOENT, f"its volume, {path}, is missing")
        return path

    def _draft(self, volume: str) -> Path:
        return self._root / f".{volume}"


def reserve(image: Path, size: int) -> None:
    """A write to a block disk must never find the file system beneath it full."""
    with open(image, "ab", opener=files.private) as file:
        os.posix_fallocate(file.fileno(), 0, size)
        os.fsync(file.fileno())


def _format(image: Path) -> None:
    if (program := shutil.which("mkfs.ext4", path=f"{os.environ.get('PATH')}:/usr/sbin:/sbin")) is None:
        raise FileNotFoundError(errno.ENOENT, "mkfs.ext4 was not found. Install e2fsprogs")
    command = [program, "-q", "-F", "-m", "0", "-E", "nodiscard", str(image)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(errno.EIO, f"mkfs.ext4 failed: {' '.join(done.stderr.split())}")
    reserve(image, image.stat().st_size)  # It may have punched holes.
    files.sync_directory(image.parent)


def _mount_image(image: Path, point: Path) -> None:
    with loop.attached(image) as device:
        try:
            mounts.mount(device, str(point), "ext4", mounts.NOSUID | mounts.NODEV, "noinit_itable")
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror}. Check {image} with e2fsck") from None
    with contextlib.suppress(OSError):  # Databases want an empty directory, and e2fsck makes this again.
        (point / "lost+found").rmdir()


def _bind(path: Path, point: Path) -> None:
    mounts.mount(str(path), str(point), flags=mounts.BIND)


def _is_mounted(point: Path) -> bool:
    """`os.path.ismount` misses a bind mount within one file system."""
    return point.resolve() in _mount_points()


def _mount_points() -> list[Path]:
    return [Path(point) for _, point, _, _ in mounts.table()]
