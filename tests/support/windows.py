"""Windows' rules for files, on Linux."""

import errno
import os
import sys
from pathlib import Path


def held_files():
    """Those that this process has open or mapped."""
    opened = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
    maps = Path("/proc/self/maps").read_text().splitlines()
    return opened | {line.split(maxsplit=5)[-1] for line in maps}


def act_as_windows(monkeypatch):
    """No file that is held can be renamed, replaced or removed."""

    def unless_held(change):
        def checked(*paths, dir_fd=None):
            folder = "" if dir_fd is None else f"/proc/self/fd/{dir_fd}"
            if held := {os.path.realpath(Path(folder, path)) for path in paths} & held_files():
                raise PermissionError(errno.EACCES, "It is being used", held.pop())
            return change(*paths, **({} if dir_fd is None else {"dir_fd": dir_fd}))

        return checked

    for name in ("unlink", "remove", "rename", "replace"):
        monkeypatch.setattr(os, name, unless_held(getattr(os, name)))
    monkeypatch.delattr(os, "sched_getaffinity")
    for name, module in list(sys.modules.items()):
        if name.startswith("onnxseq.") and hasattr(module, "ON_WINDOWS"):
            monkeypatch.setattr(module, "ON_WINDOWS", True)
