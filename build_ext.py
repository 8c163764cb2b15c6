"""Compiles the transcript scanner, with the glue that cffi writes from its header."""

from pathlib import Path

from cffi import FFI
from setuptools import Extension
from setuptools.command.build_ext import build_ext

SOURCES = Path("csrc")


class BuildExt(build_ext):
    def build_extension(self, ext: Extension) -> None:
        header = (SOURCES / "scan.h").read_text().splitlines()
        ffi = FFI()
        ffi.cdef("\n".join(line for line in header if not line.startswith("#")))
        ffi.set_source(ext.name, '#include "scan.h"')

        glue = Path(self.build_temp, "_native.c")
        glue.parent.mkdir(parents=True, exist_ok=True)
        ffi.emit_c_code(str(glue))

        ext.sources = [*ext.sources, str(glue)]
        ext.include_dirs = [str(SOURCES)]
        ext.depends = [str(path) for path in SOURCES.glob("*.h")]
        ext.extra_compile_args = ["-O3", "-fvisibility=hidden"]
        super().build_extension(ext)
