"""The settings of providers, models, credentials and the programs that can stand in for a model."""

from typing import Any, Literal

from clawtrio.config.schema import Secret
from clawtrio.config.section import Names, Positive, Seconds, Section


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
    context_window: Positive | None = None
    context_tokens: Positive | None = None
    max_tokens: Positive | None = None
    """These three are for its models that set none."""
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


class ModelChoice(Section, frozen=True):
    primary: str | None = None
    fallbacks: Names = ()


class ListedModel(Section, frozen=True):
    alias: str | None = None
    params: dict[str, Any] = {}
    agent_runtime: AgentRuntime = AgentRuntime()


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


class CodexServer(Section, frozen=True):
    command: str = "codex"
    args: Names = ("app-server", "--listen", "stdio://")
    clear_env: Names = ()
    mode: Literal["yolo", "guardian"] | None = None
    approval_policy: Literal["never", "on-request", "on-failure", "untrusted"] | None = None
    sandbox: Literal["read-only", "workspace-write", "danger-full-access"] | None = None
    request_timeout_ms: Positive = 60_000
    turn_completion_idle_timeout_ms: Positive = 60_000
