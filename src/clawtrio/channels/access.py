"""Who is let in, and with what rights. No I/O."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Final, Literal, TypeVar

from clawtrio.channels.api import Incoming
from clawtrio.config.channels import AccountSettings, DmPolicy, Room, RoomRules, overlay
from clawtrio.config.sessions import Commands

Verdict = Literal["admit", "pair", "ignore"]
R = TypeVar("R", bound=RoomRules)

ANYONE: Final = "*"


def phone_number(written: str) -> str:
    """`1 (555) 010-0000` is `+15550100000`. Anything that is no number stays as it is."""
    return "+" + re.sub(r"\D", "", written) if re.fullmatch(r"\+?[\d ().-]{5,24}", written) else written


class Gate:
    """The rules of one account."""

    def __init__(
        self, channel: str, settings: AccountSettings, commands: Commands, normal_id: Callable[[str], str] = str
    ) -> None:
        self._channel, self._settings, self._normal_id = channel, settings, normal_id
        self._allowed = self._ids(settings.allow_from or ())
        is_off = settings.dm and settings.dm.enabled is False
        self.dm_policy: DmPolicy = "disabled" if is_off else settings.dm_policy or "pairing"
        if settings.allowlist_only and self.dm_policy != "disabled":
            self.dm_policy, self._allowed = "allowlist", self._allowed - {ANYONE}
        # This list is for all services, so a bare id is taken as written: one's user id is not another's phone number.
        owners = {
            self.id_of(entry) if entry.startswith(f"{channel}:") else entry
            for entry in (written.strip().lower() for written in commands.owner_allow_from)
        }
        self._owners = (owners or self._allowed) - {ANYONE}
        listed = commands.allow_from
        self._commanders = self._ids(_entry(listed, channel) or ()) if listed else {ANYONE}
        self._rooms = settings.guilds or settings.channels or settings.groups or settings.rooms or {}

    def id_of(self, written: str) -> str:
        return self._normal_id(written.strip().lower().removeprefix(f"{self._channel}:"))

    def is_owner(self, message: Incoming) -> bool:
        # Of the aliases, those that name a whole chat make nobody in it the owner.
        return any(not name.startswith(("group:", "chat_")) for name in self._names(message) & self._owners)

    def may_command(self, message: Incoming) -> bool:
        return self._lists(self._commanders, message)

    def verdict(self, message: Incoming, approved: Collection[str]) -> Verdict:
        """`approved` are the senders who have been paired. That opens direct messages only."""
        if message.kind != "direct":
            return "admit" if self._admits_in_room(message) else "ignore"
        if self.dm_policy == "disabled":
            return "ignore"
        is_paired = self.dm_policy != "open" and any(name in approved for name in self._names(message))
        if is_paired or self._lists(self._allowed, message):
            return "admit"
        return "pair" if self.dm_policy == "pairing" else "ignore"

    def rules(self, message: Incoming) -> RoomRules:
        return self._room(message) or RoomRules()

    def needs_mention(self, message: Incoming) -> bool:
        own = self.rules(message).require_mention
        return (self._settings.require_mention if own is None else own) is not False

    def admits_guests(self, message: Incoming) -> bool:
        """Whether anyone but an owner may write to the agent in this message's group."""
        rules = self.rules(message)
        speakers = self._speakers(message, rules)
        return bool(rules.roles) or any(
            name not in self._owners or name.startswith(("group:", "chat_")) for name in speakers
        )

    def _admits_in_room(self, message: Incoming) -> bool:
        rules = self._room(message)
        if (rules is None and self._rooms) or (rules and False in (rules.enabled, rules.allow)):
            return False
        rules = rules or RoomRules()
        if "disabled" in (rules.group_policy, self._settings.group_policy):
            return False
        has_role = not set(message.roles).isdisjoint(rules.roles or ())
        return has_role or self._lists(self._speakers(message, rules), message)

    def _speakers(self, message: Incoming, rules: RoomRules) -> set[str]:
        settings = self._settings
        if rules.allow_from is not None or rules.users or rules.roles:
            return self._ids(rules.allow_from or rules.users or ())
        if (rules.group_policy or settings.group_policy) == "open" and not settings.allowlist_only:
            return {ANYONE}
        if message.kind == "group":
            return self._ids(settings.group_allow_from) if settings.group_allow_from else self._allowed
        # A channel is opened by listing it.
        return self._ids(settings.group_allow_from or [ANYONE]) if self._rooms else set()

    def _room(self, message: Incoming) -> RoomRules | None:
        """None if the room is not listed."""
        in_server = bool(self._settings.guilds)
        room_id, title = (message.space or "", None) if in_server else (message.chat, message.title)
        room: Room | None = _inherited(self._rooms, room_id, title)
        if room and room.channels:
            inner = _inherited(room.channels, message.chat, message.title)
            return inner and overlay(room, inner)
        return room and overlay(room, _inherited(room.topics or {}, message.thread) if message.thread else None)

    def _ids(self, written: Iterable[str]) -> set[str]:
        return set(map(self.id_of, written))

    def _names(self, message: Incoming) -> set[str]:
        return self._ids((message.sender, *message.aliases)) - {ANYONE}

    def _lists(self, listed: set[str], message: Incoming) -> bool:
        return ANYONE in listed or not listed.isdisjoint(self._names(message))


def _entry(lists: Mapping[str, tuple[str, ...]], channel: str) -> tuple[str, ...] | None:
    by_name = {name.strip().lower(): entries for name, entries in lists.items()}
    return by_name.get(channel, by_name.get(ANYONE))


def _inherited(rooms: Mapping[str, R], room_id: str, title: str | None = None) -> R | None:
    """A room's rules over those of `"*"`. Anyone can choose a title, so rules under one only keep `"*"` away."""
    exact = rooms.get(room_id)
    if exact is None and room_id.isalnum():  # Other ids, Signal's and Matrix's, are case-sensitive.
        exact = rooms.get(room_id.lower())
    if exact is None and title and any(key.lstrip("#").lower() == title.lower() for key in rooms):
        return None
    return overlay(rooms[ANYONE], exact) if ANYONE in rooms else exact
