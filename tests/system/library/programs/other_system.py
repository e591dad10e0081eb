"""Runs Python code with the modules and attributes hidden that macOS or Windows lacks.

The standard library and the dependencies are imported first, since they have their own code for those systems.
"""

import asyncio.unix_events
import ctypes
import importlib
import os
import signal
import socket
import sys
import time

system, code, *sys.argv[1:] = sys.argv[1:]
for name in ("click", "loguru", "psutil", "rich.progress", "ssl", "sqlite3", "tempfile", "uuid", "zoneinfo", "getpass"):
    importlib.import_module(name)
asyncio.get_event_loop_policy()


def hide(module, names):
    for name in names.split():
        if hasattr(module, name):
            delattr(module, name)


def lacking(*_):
    raise NotImplementedError


modules = ["uvloop"]
hide(os, "memfd_create pidfd_open sched_getaffinity fdatasync pipe2 posix_fadvise posix_fallocate O_PATH")
hide(time, "CLOCK_BOOTTIME")
hide(signal, "SIGRTMIN SIGPWR sigtimedwait sigwaitinfo")
hide(socket, "TCP_KEEPIDLE TCP_USER_TIMEOUT SO_PEERCRED")
ctypes.CDLL = lacking
if system == "win32":
    modules += ["fcntl", "pwd", "grp", "resource", "termios", "tty", "pty", "syslog"]
    hide(os, "uname fork register_at_fork fchmod fchown chown getuid geteuid getegid killpg setsid pread statvfs")
    hide(os, "O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_CLOEXEC sysconf set_blocking getpgrp")
    hide(time, "clock_gettime")
    hide(signal, "SIGHUP SIGKILL SIGQUIT SIGUSR1 SIGUSR2 SIGCHLD SIGPIPE SIGALRM SIGCONT SIGSTOP SIGWINCH")
    pair = socket.socketpair
    socket.socketpair = lambda family=socket.AF_UNIX: pair(family)
    hide(socket, "AF_UNIX")
    asyncio.SelectorEventLoop.add_signal_handler = lacking
sys.modules.update(dict.fromkeys(modules))
sys.platform = system
exec(code)
