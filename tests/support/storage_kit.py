"""Short ways to open storage, and to make and read what it holds."""

import json

from clawtrio.config.load import load_config
from clawtrio.envelope import Inbound, Outcome
from clawtrio.messages import UserMessage, text_of
from clawtrio.storage.local.storage import open_local_storage
from clawtrio.storage.postgres.storage import open_postgres_storage
from clawtrio.transcript.entries import MessageEntry
from clawtrio.transcript.file import new_entry_id

MAIN = "agent:main:main"
OTHER = "agent:main:other"
NOW = 1_800_000_000_000


class State:
    """A state directory, with a wall clock that stands still until it is moved."""

    def __init__(self, path):
        self.path, self.now = path, NOW
        self.sessions = path / "agents/main/sessions"
        self.store_path = self.sessions / "sessions.json"
        self.journal_path = path / "clawtrio/journal.sqlite"

    def config(self, **settings):
        return load_config(self.path, settings, {"HOME": str(self.path), "TMPDIR": str(self.path / "temp")})

    def open(self, **settings):
        config = self.config(**settings)
        return (open_postgres_storage if config.own.database.url else open_local_storage)(config, lambda: self.now)

    def read_store(self):
        return json.loads(self.store_path.read_bytes())

    def write_store(self, rows):
        self.sessions.mkdir(parents=True, exist_ok=True)
        self.store_path.write_bytes(rows if isinstance(rows, bytes) else json.dumps(rows).encode())

    def transcript_of(self, row):
        return self.sessions / (row.session_file or f"{row.session_id}.jsonl")


def message(run_id, key=MAIN, text="hello"):
    return Inbound(run_id=run_id, session_key=key, text=text, accepted_at=NOW)


def outcome(run_id, key=MAIN, **fields):
    return Outcome(**{"run_id": run_id, "session_key": key, "status": "answered", "ended_at": NOW} | fields)


def add(claim, text):
    said = UserMessage(content=text, timestamp=NOW)
    claim.append(entry := MessageEntry(new_entry_id(), claim.branch.cursor, "2027-01-15T08:00:00.000Z", said))
    return entry.id


def texts(branch):
    return [text_of(item.message.content) for item in branch.items]


async def say(storage, key, *said, **changes):
    async with storage.claim(key) as claim:
        for text in said:
            add(claim, text)
        await claim.commit(changes)
        return claim.row


async def context(storage, key=MAIN):
    async with storage.claim(key) as claim:
        return texts(claim.branch)
