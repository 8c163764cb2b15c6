"""The C module that cffi builds. `csrc/scan.h` says what each name means."""

from typing import Any, type_check_only

@type_check_only
class Library:
    CT_PORTABLE: int
    CT_SSE2: int
    CT_AVX2: int
    CT_NEON: int

    CT_BLANK: int
    CT_DAMAGED: int
    CT_UNKNOWN: int
    CT_HEADER: int
    CT_LEAF: int
    CT_SETTING: int
    CT_MESSAGE: int
    CT_CUSTOM_MESSAGE: int
    CT_BRANCH_SUMMARY: int
    CT_COMPACTION: int

    CT_HAS_PARENT: int
    CT_SIDE: int
    CT_ESCAPED_ID: int
    CT_IRREGULAR: int
    CT_DEEP: int

    def ct_has_isa(self, isa: int, /) -> bool: ...
    def ct_index_lines(self, isa: int, buf: Any, length: int, out: Any, cap: int, /) -> int: ...
    def ct_total_usage(self, isa: int, buf: Any, length: int, out: Any, cap: int, consumed: Any, /) -> int: ...

ffi: Any
lib: Library
