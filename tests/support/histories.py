"""Short ways to write a conversation."""

from pathlib import Path

from clawtrio.config.load import load_config
from clawtrio.messages import AssistantMessage, Text, ToolCall, ToolResult, Usage, UserMessage
from clawtrio.transcript.branch import Branch, Item

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="


def user(content, at=0):
    return UserMessage(content, at)


def reply(*blocks, stop="stop", tokens=0, at=0, api="openai-completions", provider="p", model="m"):
    content = tuple(Text(block) if isinstance(block, str) else block for block in blocks)
    return AssistantMessage(
        content=content, api=api, provider=provider, model=model, usage=Usage(tokens), stop_reason=stop, timestamp=at
    )


def call(call_id, name="read", **arguments):
    return ToolCall(call_id, name, arguments)


def result(call_id, text="ok", name="read", at=0):
    return ToolResult(call_id, name, (Text(text),), False, at)


def branch_of(*messages, compacted_through=0):
    items = [Item(f"e{number}", message) for number, message in enumerate(messages)]
    return Branch(items=items, compacted_through=compacted_through)


def agent_with(state_dir=Path("/state"), **defaults):
    return load_config(state_dir, {"agents": {"defaults": {"userTimezone": "UTC", **defaults}}}, {}).agent("main")
