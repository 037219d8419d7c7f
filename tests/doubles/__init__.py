"""Stand-ins for libraries that need hardware. Only the tests build or load them."""

import ctypes
import fcntl
import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

_FLAGS = ("-std=gnu11", "-O2", "-g", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread")


def _cache() -> Path:
    folder = Path(tempfile.gettempdir()) / f"ucx-md-doubles-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise RuntimeError(f"others can write to {folder}; remove it, or set TMPDIR")
    return folder


def build(soname: str, sources: Iterable[Path], flags: Sequence[str] = ()) -> Path:
    """Compile a shared library, unless it is cached, and return its path.

    Each library gets its own folder, which can therefore go on LD_LIBRARY_PATH. Headers among
    `sources` are not compiled, but a change to one causes a rebuild.
    """
    files = sorted(Path(source) for source in sources)
    compiler = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, f"-Wl,-soname,{soname}"]
    key = repr((compiler, list(flags), [(file.name, file.read_bytes()) for file in files]))
    folder = _cache() / hashlib.sha256(key.encode()).hexdigest()[:16]
    library = folder / soname
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            folder.mkdir(exist_ok=True)
            partial = folder / "partial"
            units = [str(file) for file in files if file.suffix != ".h"]
            result = subprocess.run(
                [*compiler, "-o", str(partial), *units, *flags],
                capture_output=True,
                text=True,
                check=False,
                # A sanitizer preloaded for the tests would report the compiler's own leaks.
                env={name: value for name, value in os.environ.items() if name != "LD_PRELOAD"},
            )
            if result.returncode:
                raise RuntimeError(f"cannot build {soname}:\n{result.stderr}")
            partial.rename(library)
    return library


def load(library: Path) -> ctypes.CDLL:
    """Make `library` what its soname resolves to, here and in child processes."""
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    os.environ["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys([str(library.parent), *folders]))
    return ctypes.CDLL(str(library))
