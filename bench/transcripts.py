"""Token totals beside every installed parser, and the context beside pi, with a check that the answers are the same.

    python bench/transcripts.py [--megabytes 200] [--corpus DIR] [--pi DIR] [--folders-only]

`--corpus` holds real transcripts (`*.jsonl` or `*.jsonl.xz`). `--pi` is where
`npm install --prefix DIR @mariozechner/pi-coding-agent@0.73.1` was run.
"""

import argparse
import json
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
import uuid
from functools import partial
from pathlib import Path

from clawtrio.cli.benchmark.contestants import Answer, installed_contestants
from clawtrio.cli.benchmark.display import progress_line, table
from clawtrio.cli.benchmark.generate import write_transcript
from clawtrio.cli.benchmark.race import race, race_table
from clawtrio.transcript.branch import read_branch
from clawtrio.transcript.history import context_json
from clawtrio.transcript.source import open_source
from clawtrio.transcript.usage import read_usage

SMALL_FILES_KB = (30, 100, 250, 600)
# pi upgrades an old file in place. It gets a copy, and its best round is one in which that has been done already.
PI_SCRIPT = """
const [module, path] = process.argv.slice(1);
const { SessionManager } = await import(module);
let seconds = Infinity, messages;
for (let round = 0; round < 4; round++) {
  const began = performance.now();
  messages = SessionManager.open(path).buildSessionContext().messages;
  seconds = Math.min(seconds, (performance.now() - began) / 1000);
}
process.stdout.write(JSON.stringify({ seconds, messages }));
"""


def best_seconds(work, timer=time.perf_counter):
    return min(timeit.repeat(work, timer=timer, number=1, repeat=7))


def unpack(corpus, scratch):
    paths = []
    for path in sorted([*corpus.glob("*.jsonl"), *corpus.glob("*.jsonl.xz")]):
        paths.append(scratch / path.name.removesuffix(".xz"))
        paths[-1].write_bytes(lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes())
    return paths


def compare_totals(title, path):
    """Prints the race, and returns whether all agreed."""
    with progress_line() as show:
        results = race([path], installed_contestants()[0], show)
    print(f"\n## {title}\n{race_table(results)}")

    directory = path.with_suffix("")
    directory.mkdir()
    copies = 4 * os.cpu_count()
    for number in range(copies):
        (directory / f"{number}.jsonl").hardlink_to(path)
    seconds = best_seconds(lambda: read_usage(directory)) / copies
    fastest_peer = min(result.seconds for result in results.results[1:] if result.seconds)
    print(f"A directory on {os.cpu_count()} cores: {results.bytes / 1e6 / seconds:,.0f} MB/s, ", end="")
    print(f"{fastest_peer / seconds:.1f} times the fastest peer on one")
    print(f"Repeated, with a cache: {best_seconds(lambda: read_usage(path, cache_dir=directory)) * 1000:.1f} ms")
    adds_up = read_usage(directory).input == copies * results.results[0].totals.input
    return adds_up and all(result.agrees for result in results.results)


def compare_folders(title, path):
    """The same lines, cut into small files. Prints a table, and returns whether the totals were the same."""
    peer, rows = installed_contestants()[0]["msgspec"], [["KB a file", "Files", "MB/s", "msgspec", "Ratio", "By CPU"]]
    agreed = True
    for kilobytes in SMALL_FILES_KB:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder, path.open("rb") as whole:
            files = []
            while lines := whole.read(kilobytes * 1000) + whole.readline():
                files.append(Path(folder, f"{uuid.uuid4()}.jsonl"))
                files[-1].write_bytes(lines)
            works = partial(read_usage, folder), lambda folder=folder: sum(map(peer, Path(folder).iterdir()), Answer())
            ours, theirs = (work() for work in works)
            agreed &= theirs.agrees_with(Answer(ours.input, ours.output, ours.cache_read, ours.cache_write, ours.cost))
            ours, theirs = map(best_seconds, works)
            our_cpu, their_cpu = (best_seconds(work, time.process_time) for work in works)
        speeds = (f"{path.stat().st_size / 1e6 / seconds:,.0f}" for seconds in (ours, theirs))
        rows.append(
            [str(kilobytes), f"{len(files):,}", *speeds, f"{theirs / ours:.1f}x", f"{their_cpu / our_cpu:.1f}x"]
        )
    print(f"\n## {title}, in small files: read_usage on {os.cpu_count()} cores, msgspec on one\n{table(rows)}")
    return agreed


def compare_contexts(paths, pi):
    """Prints a table, and returns whether pi gave the same messages."""
    module = pi.resolve() / "node_modules/@mariozechner/pi-coding-agent/dist/core/session-manager.js"
    rows = [["File", "Messages", "pi, ms", "read_branch, ms", "Ratio", "context_json, ms", "Ratio", "Messages"]]
    for path in paths:
        copy = shutil.copy(path, path.with_suffix(".pi"))
        command = ["node", "--input-type=module", "-e", PI_SCRIPT, module.as_uri(), copy]
        theirs = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

        def typed(path=path):
            with open_source(path) as source:
                return read_branch(source)

        row = [path.name, str(len(theirs["messages"])), f"{theirs['seconds'] * 1000:,.1f}"]
        for seconds in best_seconds(typed), best_seconds(lambda path=path: context_json(path)):
            row += [f"{seconds * 1000:.2f}", f"{theirs['seconds'] / seconds:,.1f}x"]
        ours = json.loads(context_json(path))["messages"]
        rows.append([*row, "same" if ours == theirs["messages"] and len(typed().items) == len(ours) else "differ"])
    print(f"\n## Context\n{table(rows)}")
    return all(row[-1] == "same" for row in rows[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--pi", type=Path)
    parser.add_argument("--folders-only", action="store_true", help="only the folders of small files")
    options = parser.parse_args()
    comparisons = [compare_folders] if options.folders_only else [compare_totals, compare_folders]

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        generated = scratch / "generated.jsonl"
        write_transcript(generated, options.megabytes)
        agreed = min(compare("Generated", generated) for compare in comparisons)

        real = unpack(options.corpus, scratch) if options.corpus else []
        if real:
            repeated, content = scratch / "repeated.jsonl", b"".join(path.read_bytes() for path in real)
            repeated.write_bytes(content * max(1, options.megabytes * 2**20 // len(content)))
            agreed &= min(compare("Real content, repeated", repeated) for compare in comparisons)
        if options.pi:
            agreed &= compare_contexts([generated, *real], options.pi)
    if not agreed:
        sys.exit("The answers differ.")


if __name__ == "__main__":
    main()
