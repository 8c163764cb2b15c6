"""The settings of tools, MCP servers and plugins."""

from typing import Literal

from clawtrio.config.models import CodexServer
from clawtrio.config.schema import Secret
from clawtrio.config.section import Count, Names, OnSwitch, Positive, Seconds, Section, Switch


class ToolRules(Section, frozen=True):
    profile: Literal["minimal", "coding", "messaging", "full"] | None = None
    allow: Names = ()
    also_allow: Names = ()
    deny: Names = ()


class ExecSettings(Section, frozen=True):
    security: Literal["deny", "allowlist", "full"] | None = None
    ask: Literal["off", "on-miss", "always"] | None = None
    host: Literal["auto", "gateway", "sandbox", "node"] = "auto"
    background_ms: Count = 10_000
    timeout_sec: Seconds = 1800
    cleanup_ms: Count = 1_800_000


class SessionTools(Section, frozen=True):
    visibility: Literal["self", "tree", "agent", "all"] | None = None


class SubagentTools(Section, frozen=True):
    tools: ToolRules = ToolRules()


class AgentToAgent(Switch, frozen=True):
    allow: Names = ()


class Tools(ToolRules, frozen=True):
    sessions: SessionTools = SessionTools()
    subagents: SubagentTools = SubagentTools()
    agent_to_agent: AgentToAgent = AgentToAgent()
    exec: ExecSettings = ExecSettings()
    elevated: OnSwitch = OnSwitch()


class McpToolFilter(Section, frozen=True):
    include: Names = ()
    exclude: Names = ()


class McpServer(Section, frozen=True):
    enabled: bool = True
    command: str | None = None
    args: Names = ()
    env: dict[str, str | bool] = {}
    cwd: str | None = None
    working_directory: str | None = None
    url: str | None = None
    transport: str | None = None
    type: str | None = None
    """Another name for `transport`."""
    headers: dict[str, Secret] = {}
    timeout: Seconds | None = None
    request_timeout_ms: Positive | None = None
    connect_timeout: Seconds | None = None
    connection_timeout_ms: Positive | None = None
    supports_parallel_tool_calls: bool = False
    tool_filter: McpToolFilter = McpToolFilter()


class Mcp(Section, frozen=True):
    servers: dict[str, McpServer] = {}


class PluginSettings(Section, frozen=True):
    app_server: CodexServer = CodexServer()


class PluginEntry(Section, frozen=True):
    enabled: bool = True
    config: PluginSettings = PluginSettings()


class Plugins(Section, frozen=True):
    enabled: bool = True
    allow: Names = ()
    deny: Names = ()
    slots: dict[str, str] = {}
    entries: dict[str, PluginEntry] = {}

    def permits(self, name: str) -> bool:
        """Whether the built-in counterpart of a plugin is on: `memory-core`, or a channel by its name."""
        allowed = not self.allow or name in map(str.lower, self.allow)
        denied = name in map(str.lower, self.deny) or not self.entries.get(name, PluginEntry()).enabled
        return self.enabled and allowed and not denied
