"""An engine that keeps a chat agent's conversations in order.

The names are imported on first use, so that the command line and `read_usage` do not pay for the engine.
"""

TYPE_CHECKING = False  # As `typing.TYPE_CHECKING`, without importing `typing`.
if TYPE_CHECKING:
    from clawtrio import errors as errors
    from clawtrio import events as events
    from clawtrio import messages as messages
    from clawtrio.automation.opening import open_automation as open_automation
    from clawtrio.channels.api import Channel as Channel
    from clawtrio.channels.api import Incoming as Incoming
    from clawtrio.channels.opening import open_channels as open_channels
    from clawtrio.engine.core import Compaction as Compaction
    from clawtrio.engine.engine import Engine as Engine
    from clawtrio.engine.opening import open_engine as open_engine
    from clawtrio.engine.turn import Turn as Turn
    from clawtrio.envelope import Attachment as Attachment
    from clawtrio.envelope import Outcome as Outcome
    from clawtrio.envelope import QueueOptions as QueueOptions
    from clawtrio.envelope import Route as Route
    from clawtrio.envelope import Sender as Sender
    from clawtrio.envelope import TurnOptions as TurnOptions
    from clawtrio.errors import ClawtrioError as ClawtrioError
    from clawtrio.providers.api import Delta as Delta
    from clawtrio.providers.api import Provider as Provider
    from clawtrio.providers.api import Request as Request
    from clawtrio.tools.api import ToolContext as ToolContext
    from clawtrio.tools.function import tool as tool
    from clawtrio.transcript.usage import read_usage as read_usage

__version__ = "0.1.0"

_MODULES = ("errors", "events", "messages")
_HOMES = {
    **dict.fromkeys(("Channel", "Incoming"), "channels.api"),
    "open_channels": "channels.opening",
    "open_automation": "automation.opening",
    "Compaction": "engine.core",
    "Engine": "engine.engine",
    "open_engine": "engine.opening",
    "Turn": "engine.turn",
    **dict.fromkeys(("Attachment", "Outcome", "QueueOptions", "Route", "Sender", "TurnOptions"), "envelope"),
    "ClawtrioError": "errors",
    **dict.fromkeys(("Delta", "Provider", "Request"), "providers.api"),
    "ToolContext": "tools.api",
    "tool": "tools.function",
    "read_usage": "transcript.usage",
}

if not TYPE_CHECKING:
    __all__ = sorted([*_HOMES, *_MODULES])

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in _MODULES:
            return import_module(f"clawtrio.{name}")
        if name in _HOMES:
            return getattr(import_module(f"clawtrio.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'clawtrio' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
