"""Build each extension from a folder of C: its `api.h` is what cffi exposes."""

import copy
import re
import sysconfig
from pathlib import Path

from cffi import FFI
from setuptools import Extension
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

FLAGS = ["-std=gnu11", "-O2", "-D_GNU_SOURCE", "-pthread", "-fvisibility=hidden"]

# Free-threaded Python does not have 3.11's stable ABI, so a build for it serves only that version.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


def declarations(header: Path) -> str:
    """Return a header as cffi reads it: with its local includes, less other directives."""
    text = re.sub(
        r'^#include "(.+)"$',
        lambda match: declarations(header.parent / match[1]),
        header.read_text(),
        flags=re.MULTILINE,
    )
    return re.sub(r"^#.*$", "", text, flags=re.MULTILINE)


def emit(name: str, header: Path, folder: Path) -> list[Path]:
    """Write cffi's C for a module into `folder`, and return all of the module's sources."""
    ffi = FFI()
    ffi.cdef(declarations(header))
    ffi.set_source(name, f'#include "{header.name}"')
    folder.mkdir(parents=True, exist_ok=True)
    generated = folder / f"{name}.c"
    ffi.emit_c_code(str(generated))
    # A folder with an `api.h` of its own is another extension.
    others = {other.parent for other in header.parent.glob("*/api.h")}
    return [
        generated,
        *sorted(each for each in header.parent.rglob("*.c") if each.parent not in others),
    ]


class BuildWheel(bdist_wheel):
    def initialize_options(self) -> None:
        super().initialize_options()
        if STABLE_ABI:
            self.py_limited_api = "cp311"


class BuildExt(build_ext):
    def finalize_options(self) -> None:
        for ext in self.distribution.ext_modules or ():
            assert isinstance(ext, Extension)
            ext.py_limited_api = STABLE_ABI
        super().finalize_options()

    def build_extension(self, ext: Extension) -> None:
        header = Path(*ext.sources)
        # A copy, because the sdist and the editable install go on reading the declared sources.
        ext = copy.copy(ext)
        ext.sources = [str(source) for source in emit(ext.name, header, Path(self.build_temp))]
        ext.include_dirs = [str(header.parent)]
        ext.depends = [str(path) for path in header.parent.rglob("*.h")]
        ext.libraries = ["dl"]
        ext.extra_compile_args = FLAGS
        ext.extra_link_args = ["-pthread"]
        super().build_extension(ext)
