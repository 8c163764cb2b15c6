#!/bin/sh
# Fuzzes the C scanner under ASan and UBSan, then replays all that the fuzzer kept on the NEON code, under QEMU.
#
#     bench/fuzz_scanner.sh [SECONDS]
#
# Needs clang with libFuzzer, gcc-aarch64-linux-gnu and qemu-user. Inputs and findings stay in $FUZZ_DIR.
set -eu
cd "$(dirname "$0")/.."
work=${FUZZ_DIR:-${TMPDIR:-/tmp}/clawtrio-fuzz-scanner}
mkdir -p "$work/inputs"

"${PYTHON:-.venv/bin/python}" - "$work/inputs" <<'PYTHON'
import pathlib, random, sys
from tests.support.transcripts import random_lines

for seed in range(500):
    pathlib.Path(sys.argv[1], f"seed-{seed}").write_bytes(b"\n".join(random_lines(random.Random(seed), 1 + seed % 4)))
pathlib.Path(sys.argv[1], "seed-deep").write_bytes(b'{"a":' + b'[{"a":' * 200 + b"0" + b"}]" * 200 + b"}")
PYTHON

build="-Wall -Wextra -Werror -Icsrc bench/fuzz_scanner.c csrc/*.c"
clang -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all $build -o "$work/fuzz"
"$work/fuzz" -max_total_time="${1:-600}" -max_len=8192 -artifact_prefix="$work/" "$work/inputs"

aarch64-linux-gnu-gcc -O3 -static -DREPLAY $build -o "$work/replay-neon"
find "$work/inputs" -type f -exec qemu-aarch64 "$work/replay-neon" {} +
