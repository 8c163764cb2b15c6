"""The settings of an agent, and of what it is shown."""

from datetime import timedelta
from typing import Any, Literal

from clawtrio.config.automation import Heartbeat, Subagents
from clawtrio.config.channels import GroupChat
from clawtrio.config.models import CliBackend, ListedModel, ModelChoice
from clawtrio.config.schema import Minutes, Size
from clawtrio.config.section import Count, Names, OnSwitch, Positive, Ratio, Seconds, Section
from clawtrio.config.tools import Tools

WorkspaceAccess = Literal["rw", "ro", "none"]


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


class Sandbox(Section, frozen=True):
    mode: Literal["off", "non-main", "all"] = "off"
    workspace_access: WorkspaceAccess | None = None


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
