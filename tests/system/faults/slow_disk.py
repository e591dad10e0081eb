"""A slow disk: a preloaded library delays each fsync and fdatasync of the processes that load it."""

import shutil
import subprocess

import pytest

_SOURCE = r"""
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static void delay(void) {
    char text[16] = {0};
    int file = open(DELAY_FILE, O_RDONLY | O_CLOEXEC);
    if (file >= 0) {
        ssize_t size = read(file, text, sizeof text - 1);
        close(file);
        if (size > 0) usleep(1000 * atoi(text));
    }
}

int fsync(int file) { delay(); return syscall(SYS_fsync, file); }
int fdatasync(int file) { delay(); return syscall(SYS_fdatasync, file); }
"""


class SlowDisk:
    """Start a process with `env` among its variables. Its syncs are as fast as ever until `set_delay` is called."""

    def __init__(self, folder):
        if not shutil.which("gcc"):
            pytest.skip("needs gcc")
        self._delay_file, library = folder / "sync-delay", folder / "slow-sync.so"
        options = "-shared", "-fPIC", f'-DDELAY_FILE="{self._delay_file}"', "-o", library
        subprocess.run(["gcc", "-x", "c", "-", *options], input=_SOURCE, text=True, check=True)
        self.env = {"LD_PRELOAD": str(library)}

    def set_delay(self, seconds):
        self._delay_file.write_text(str(round(1000 * seconds)))
