"""What a run is doing, and when it last got anywhere."""

from __future__ import annotations

from typing import Literal

import trio

Activity = Literal["model", "tool", "waiting", "stopping"]


class Pulse:
    def __init__(self) -> None:
        self.activity: Activity = "model"
        self.began_s = self.progress_s = trio.current_time()

    def beat(self, activity: Activity | None = None) -> None:
        self.activity = activity or self.activity
        self.progress_s = trio.current_time()
