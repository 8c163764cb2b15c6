"""The settings that clawtrio serves, with their defaults. `openclaw.json` spells each name in camel case.

These types are the whole schema: to serve another key, add a field. A key without one is listed in `Config.unserved`.
None means that the key is not set, where that differs from every value.
"""

from datetime import timedelta
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from clawtrio.config.channels import Binding, Channels, DmScope, GroupChat
from clawtrio.config.schema import Days, Minutes, Secret, Size, TimeOfDay

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]
Ratio = Annotated[float, Meta(ge=0, le=1)]
Dollars = Annotated[float, Meta(ge=0)]
Names = tuple[str, ...]
WorkspaceAccess = Literal["rw", "ro", "none"]
QueueMode = Literal["steer", "followup", "collect", "interrupt"]


class Section(Struct, frozen=True, rename="camel"):
    pass


class Switch(Section, frozen=True):
    enabled: bool = False


class OnSwitch(Section, frozen=True):
    enabled: bool = True


# Models


class Price(Section, frozen=True):
    """US dollars for a million tokens."""

    input: float = 0.0
    output: float = 0.0
    cache_read: float = 0.0
    cache_write: float = 0.0


class AgentRuntime(Section, frozen=True):
    id: str | None = None


class ModelSettings(Section, frozen=True):
    """What is None here is left to the catalog."""

    id: str
    name: str | None = None
    api: str | None = None
    base_url: str | None = None
    context_window: Positive | None = None
    context_tokens: Positive | None = None
    max_tokens: Positive | None = None
    reasoning: bool | None = None
    input: Names | None = None
    cost: Price | None = None
    headers: dict[str, Secret] = {}
    agent_runtime: AgentRuntime | None = None
    compat: dict[str, Any] = {}
    params: dict[str, Any] = {}


class ProviderSettings(Section, frozen=True):
    base_url: str | None = None
    api_key: Secret | None = None
    api: str | None = None
    auth: Literal["api-key", "oauth", "token", "aws-sdk"] | None = None
    headers: dict[str, Secret] = {}
    auth_header: bool | None = None
    timeout_seconds: Seconds | None = None
    agent_runtime: AgentRuntime = AgentRuntime()
    models: tuple[ModelSettings, ...] = ()


class Models(Section, frozen=True):
    mode: Literal["merge", "replace"] = "merge"
    providers: dict[str, ProviderSettings] = {}


class AuthProfile(Section, frozen=True):
    provider: str | None = None
    mode: str | None = None


class Auth(Section, frozen=True):
    order: dict[str, Names] = {}
    profiles: dict[str, AuthProfile] = {}


# Tools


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


class CodexServer(Section, frozen=True):
    command: str = "codex"
    args: Names = ("app-server", "--listen", "stdio://")
    clear_env: Names = ()
    mode: Literal["yolo", "guardian"] | None = None
    approval_policy: Literal["never", "on-request", "on-failure", "untrusted"] | None = None
    sandbox: Literal["read-only", "workspace-write", "danger-full-access"] | None = None
    request_timeout_ms: Positive = 60_000
    turn_completion_idle_timeout_ms: Positive = 60_000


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


# Agents


class MemoryFlush(Section, frozen=True):
    enabled: bool = True
    soft_threshold_tokens: Count = 4000
    prompt: str | None = None
    system_prompt: str | None = None
    model: str | None = None
    force_flush_transcript_bytes: Size = 0


class Compaction(Section, frozen=True):
    enabled: bool = True
    mode: Literal["default", "safeguard"] = "default"
    """Accepted, and without effect: there is one algorithm."""
    reserve_tokens: Count = 16_384
    reserve_tokens_floor: Count = 20_000
    keep_recent_tokens: Count = 20_000
    timeout_seconds: Seconds = 180
    model: str | None = None
    custom_instructions: str | None = None
    memory_flush: MemoryFlush = MemoryFlush()


class SoftTrim(Section, frozen=True):
    max_chars: Count = 4000
    head_chars: Count = 1500
    tail_chars: Count = 1500


class HardClear(Section, frozen=True):
    enabled: bool = True
    placeholder: str = "[This old tool result was removed to save space.]"


class PrunedTools(Section, frozen=True):
    allow: Names = ()
    deny: Names = ()


class ContextPruning(Section, frozen=True):
    mode: Literal["off", "cache-ttl"] = "off"
    ttl: Minutes = timedelta(minutes=5)
    keep_last_assistants: Count = 3
    soft_trim_ratio: Ratio = 0.3
    hard_clear_ratio: Ratio = 0.5
    min_prunable_tool_chars: Count = 50_000
    soft_trim: SoftTrim = SoftTrim()
    hard_clear: HardClear = HardClear()
    tools: PrunedTools = PrunedTools()


class ModelChoice(Section, frozen=True):
    primary: str | None = None
    fallbacks: Names = ()


class ListedModel(Section, frozen=True):
    alias: str | None = None
    params: dict[str, Any] = {}
    agent_runtime: AgentRuntime = AgentRuntime()


class Sandbox(Section, frozen=True):
    mode: Literal["off", "non-main", "all"] = "off"
    workspace_access: WorkspaceAccess | None = None


class ActiveHours(Section, frozen=True):
    start: TimeOfDay = 0
    end: TimeOfDay = 24 * 60
    timezone: str = "user"


class Heartbeat(Section, frozen=True):
    every: Minutes = timedelta(minutes=30)
    prompt: str | None = None
    model: str | None = None
    session: str = "main"
    isolated_session: bool = False
    target: str = "none"
    to: str | None = None
    account_id: str | None = None
    direct_policy: Literal["allow", "block"] = "allow"
    ack_max_chars: Count = 300
    timeout_seconds: Seconds = 600
    active_hours: ActiveHours | None = None


class Subagents(Section, frozen=True):
    max_concurrent: Positive = 8
    max_spawn_depth: Annotated[int, Meta(ge=1, le=5)] = 1
    max_children_per_agent: Positive = 5
    run_timeout_seconds: Annotated[float, Meta(ge=0)] = 0
    allow_agents: Names = ()
    model: str | ModelChoice | None = None
    thinking: str | None = None

    @property
    def primary(self) -> str | None:
        return self.model.primary if isinstance(self.model, ModelChoice) else self.model


class CliBackend(Section, frozen=True):
    command: str | None = None
    args: Names = ()
    resume_args: Names = ()
    input: Literal["arg", "stdin"] = "arg"
    max_prompt_arg_chars: Positive | None = None
    output: Literal["text", "json", "jsonl"] = "text"
    resume_output: Literal["text", "json", "jsonl"] | None = None
    model_arg: str | None = None
    model_aliases: dict[str, str] = {}
    session_arg: str | None = None
    session_args: Names = ()
    session_mode: Literal["always", "existing", "none"] = "always"
    session_id_fields: Names = ("session_id", "sessionId", "conversation_id", "conversationId", "thread_id")
    system_prompt_arg: str | None = None
    system_prompt_file_arg: str | None = None
    system_prompt_when: Literal["first", "always", "never"] = "first"
    image_arg: str | None = None
    image_mode: Literal["repeat", "list"] = "repeat"
    env: dict[str, str] = {}
    clear_env: Names = ()
    serialize: bool = False


class AgentDefaults(Section, frozen=True):
    model: str | ModelChoice | None = None
    models: dict[str, ListedModel] = {}
    params: dict[str, Any] = {}
    workspace: str | None = None
    max_concurrent: Positive = 4
    timeout_seconds: Seconds = 172_800
    context_tokens: Positive | None = None
    user_timezone: str | None = None
    thinking_default: str | None = None
    verbose_default: str | None = None
    skip_bootstrap: bool = False
    bootstrap_max_chars: Positive = 20_000
    bootstrap_total_max_chars: Positive = 60_000
    skills: Names | None = None
    sandbox: Sandbox = Sandbox()
    memory_search: OnSwitch = OnSwitch()
    compaction: Compaction = Compaction()
    context_pruning: ContextPruning = ContextPruning()
    cli_backends: dict[str, CliBackend] = {}
    heartbeat: Heartbeat | None = None
    subagents: Subagents = Subagents()


class AgentEntry(AgentDefaults, frozen=True, kw_only=True):
    id: str
    default: bool = False
    name: str | None = None
    agent_dir: str | None = None
    group_chat: GroupChat = GroupChat()
    tools: Tools = Tools()


class Agents(Section, frozen=True):
    defaults: AgentDefaults = AgentDefaults()
    list: tuple[AgentEntry, ...] = ()


# Sessions and messages


class Reset(Section, frozen=True):
    """What is None comes from the next more general rule, and in the end is a daily reset at 04:00."""

    mode: Literal["daily", "idle"] | None = None
    at_hour: Annotated[int, Meta(ge=0, le=23)] | None = None
    idle_minutes: Annotated[float, Meta(ge=0)] | None = None


class Maintenance(Section, frozen=True):
    mode: Literal["enforce", "warn"] = "enforce"
    prune_after: Days = timedelta(days=30)
    max_entries: Positive = 500


class SendMatch(Section, frozen=True):
    channel: str | None = None
    chat_type: str | None = None
    key_prefix: str | None = None
    raw_key_prefix: str | None = None


class SendRule(Section, frozen=True):
    action: Literal["allow", "deny"]
    match: SendMatch = SendMatch()


class SendPolicy(Section, frozen=True):
    default: Literal["allow", "deny"] = "allow"
    rules: tuple[SendRule, ...] = ()


class SessionSettings(Section, frozen=True):
    scope: Literal["per-sender", "global"] = "per-sender"
    dm_scope: DmScope | None = None
    identity_links: dict[str, Names] = {}
    store: str | None = None
    idle_minutes: Annotated[float, Meta(ge=0)] | None = None
    reset: Reset | None = None
    reset_by_type: dict[str, Reset] = {}
    reset_by_channel: dict[str, Reset] = {}
    reset_triggers: Names = ("/new", "/reset")
    maintenance: Maintenance | None = None
    send_policy: SendPolicy = SendPolicy()


class QueueSettings(Section, frozen=True):
    mode: QueueMode = "steer"
    debounce_ms: Count = 500
    cap: int = 20
    drop: Literal["old", "new", "summarize"] = "summarize"
    by_channel: dict[str, QueueMode] = {}
    debounce_ms_by_channel: dict[str, Count] = {}


class Messages(Section, frozen=True):
    queue: QueueSettings = QueueSettings()
    group_chat: GroupChat = GroupChat()


class Commands(Section, frozen=True):
    owner_allow_from: Names = ()
    allow_from: dict[str, Names] | None = None


class Diagnostics(Section, frozen=True):
    enabled: bool = True
    stuck_session_warn_ms: int = 120_000
    stuck_session_abort_ms: int | None = None


# Background work


class CronRetry(Section, frozen=True):
    max_attempts: Count = 3
    backoff_ms: tuple[Positive, ...] = (30_000, 60_000, 300_000)


class CronRunLog(Section, frozen=True):
    keep_lines: Positive = 200


class CronSettings(OnSwitch, frozen=True):
    max_concurrent_runs: Positive = 8
    store: str | None = None
    retry: CronRetry = CronRetry()
    run_log: CronRunLog = CronRunLog()


class Hooks(Switch, frozen=True):
    token: Secret | None = None
    path: str = "/hooks"
    max_body_bytes: Size = 262_144
    default_session_key: str | None = None
    allow_request_session_key: bool = False
    allowed_session_key_prefixes: Names = ()
    allowed_agent_ids: Names | None = None


# The gateway


class RateLimit(Section, frozen=True):
    max_attempts: Positive = 10
    window_ms: Positive = 60_000
    lockout_ms: Positive = 300_000


class GatewayAuth(Section, frozen=True):
    mode: Literal["none", "token", "password", "trusted-proxy"] | None = None
    token: Secret | None = None
    password: Secret | None = None
    rate_limit: RateLimit = RateLimit()


class Tls(Section, frozen=True):
    enabled: bool = False
    cert_path: str | None = None
    key_path: str | None = None


class ControlUi(Section, frozen=True):
    enabled: bool = True
    allowed_origins: Names = ()
    dangerously_disable_device_auth: bool = False


class Endpoints(Section, frozen=True):
    chat_completions: Switch = Switch()


class Http(Section, frozen=True):
    endpoints: Endpoints = Endpoints()


class GatewaySettings(Section, frozen=True):
    mode: Literal["local", "remote"] = "local"
    """Accepted, and without effect. The `remote` that goes with it is listed as not served."""
    bind: Literal["loopback", "lan", "auto", "tailnet", "custom"] = "loopback"
    custom_bind_host: str | None = None
    port: Annotated[int, Meta(ge=0, le=65_535)] = 18_789
    auth: GatewayAuth = GatewayAuth()
    tls: Tls = Tls()
    control_ui: ControlUi = ControlUi()
    http: Http = Http()


class Settings(Section, frozen=True):
    """The root of `openclaw.json`."""

    models: Models = Models()
    auth: Auth = Auth()
    agents: Agents = Agents()
    tools: Tools = Tools()
    mcp: Mcp = Mcp()
    plugins: Plugins = Plugins()
    session: SessionSettings = SessionSettings()
    messages: Messages = Messages()
    commands: Commands = Commands()
    channels: Channels = Channels()
    bindings: tuple[Binding, ...] = ()
    diagnostics: Diagnostics = Diagnostics()
    cron: CronSettings = CronSettings()
    hooks: Hooks = Hooks()
    gateway: GatewaySettings = GatewaySettings()


# clawtrio's own file


class Spend(Section, frozen=True):
    per_run_usd: Dollars | None = None
    per_day_usd: Dollars | None = None


class Database(Section, frozen=True):
    url: Secret | None = None
    lease_seconds: Annotated[float, Meta(ge=0.5, le=3600)] = 10


class OwnSettings(Section, frozen=True):
    """The root of `<state>/clawtrio/config.json5`."""

    max_steps: Positive = 100
    max_pending: Positive = 100_000
    approval_timeout_seconds: Seconds = 300
    model_idle_seconds: Seconds = 120
    outcome_retention_days: Annotated[float, Meta(gt=0)] = 7
    context_cache_mb: Annotated[float, Meta(ge=0)] = 32
    spend: Spend = Spend()
    database: Database = Database()
    lanes: dict[str, Positive] = {}
    guest_tools: Names = ()
    channels: Channels = Channels()
    """Laid over the `channels` of `openclaw.json`, for the keys that OpenClaw would refuse."""
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
