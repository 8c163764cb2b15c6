"""Compiles the transcript scanner."""

from setuptools.command.build_ext import build_ext


class BuildExt(build_ext):
    pass
