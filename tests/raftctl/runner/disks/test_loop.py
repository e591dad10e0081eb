"""An image counts as free only once its loop device has let go of it."""

import fcntl
from types import SimpleNamespace

import pytest

from raftctl.runner.disks import loop


@pytest.fixture
def image_held_for(tmp_path, monkeypatch):
    """An image that is locked as a device would lock it, for some seconds of a simulated clock."""
    with (image := tmp_path / "image").open("wb") as device:
        fcntl.flock(device, fcntl.LOCK_EX)

        def hold(seconds):
            pauses = []

            def sleep(pause):
                pauses.append(pause)
                if sum(pauses) >= seconds:
                    device.close()

            monkeypatch.setattr(loop, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: sum(pauses)))
            return image

        yield hold


def test_a_device_that_is_slow_to_detach_is_waited_for(image_held_for):
    image = image_held_for(3)

    with loop.exclusively(image), image.open("rb") as rival, pytest.raises(BlockingIOError):
        fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_an_image_that_stays_mounted_is_refused(image_held_for):
    with pytest.raises(OSError, match="still mounted somewhere"), loop.exclusively(image_held_for(60)):
        pass
