"""Token counts without a tokenizer, and cutting text to fit one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

import msgspec

from clawtrio.context.mend import is_transcript_only
from clawtrio.messages import (
    AssistantMessage,
    BashExecution,
    BranchSummary,
    CompactionSummary,
    Image,
    Message,
    Text,
    Thinking,
    ToolCall,
)
from clawtrio.transcript.branch import Branch

IMAGE_TOKENS: Final = 1200
MESSAGE_TOKENS: Final = 4
"""What a chat template spends on the role and the delimiters."""
MAX_RESULT_TOKENS: Final = 32_000
_NOTE_TOKENS: Final = 16
_SAMPLES: Final = 256
_SAMPLE_CHARS: Final = 256

Content = tuple[Text | Image, ...]


def estimate_text(text: str) -> int:
    """A quarter of a token for an ASCII character, a half for Cyrillic or Arabic, one for CJK, and more for emoji."""
    if text.isascii():
        return (len(text) + 3) // 4
    if len(text) > 2 * _SAMPLES * _SAMPLE_CHARS:  # Encoding all of it would hold the event loop.
        starts = (at * (len(text) - _SAMPLE_CHARS) // (_SAMPLES - 1) for at in range(_SAMPLES))
        sample = "".join(text[start : start + _SAMPLE_CHARS] for start in starts)
        return estimate_text(sample) * len(text) // len(sample)
    extra_bytes = len(text.encode(errors="surrogatepass")) - len(text)
    return (len(text.encode("ascii", "ignore")) + 2 * extra_bytes + 3) // 4


def estimate_content(content: str | Sequence[Text | Image | Thinking | ToolCall]) -> int:
    if isinstance(content, str):
        return estimate_text(content)
    tokens = 0
    for block in content:
        if isinstance(block, Text):
            tokens += estimate_text(block.text)
        elif isinstance(block, ToolCall):
            tokens += estimate_text(block.name) + (len(msgspec.json.encode(block.arguments)) + 2) // 3
        else:
            tokens += IMAGE_TOKENS if isinstance(block, Image) else estimate_text(block.thinking)
    return tokens


def estimate(message: Message) -> int:
    """The tokens that a message adds to a request: none if it is never sent."""
    if isinstance(message, AssistantMessage):
        if message.stop_reason in ("error", "aborted") or is_transcript_only(message):
            return 0
    elif isinstance(message, (CompactionSummary, BranchSummary)):
        return MESSAGE_TOKENS + estimate_text(message.summary)
    elif isinstance(message, BashExecution):
        return 0 if message.exclude_from_context else MESSAGE_TOKENS + estimate_text(message.command + message.output)
    return MESSAGE_TOKENS + estimate_content(message.content)


def context_tokens(branch: Branch, overhead: int = 0) -> int:
    """The size of the next request: the last count that a model reported, plus estimates of what came after.

    A count from before the last compaction is stale. With no count, `overhead` stands for system prompt and tools.
    """
    tokens = 0
    for at in range(len(branch.items) - 1, -1, -1):
        message = branch.items[at].message
        if isinstance(message, AssistantMessage) and at >= branch.compacted_through:
            usage = message.usage
            if usage.context > usage.output and message.stop_reason not in ("error", "aborted"):
                return tokens + usage.context
        tokens += estimate(message)
    return tokens + overhead


def chars_within(text: str, tokens: int) -> int:
    """The length of the longest start of `text` that is estimated at no more than `tokens`."""
    low, high = 0, min(len(text), 4 * max(tokens, 0))
    if estimate_text(text[:high]) <= tokens:
        return high
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if estimate_text(text[:middle]) <= tokens else (low, middle - 1)
    return low


def without_middle(text: str, head_chars: int, tail_chars: int) -> str:
    """The two ends of a text, and a note of how much lay between them."""
    if (left_out := len(text) - head_chars - tail_chars) <= 0:
        return text
    return f"{text[:head_chars]}\n[... {left_out} characters left out ...]\n{text[len(text) - tail_chars :]}"


def cap_text(text: str, tokens: int) -> str:
    if len(text) <= 4 * tokens and estimate_text(text) <= tokens:
        return text
    room = max(tokens - _NOTE_TOKENS, 0)
    tail = room // 3
    return without_middle(text, chars_within(text, room - tail), chars_within(text[: -4 * tail - 1 : -1], tail))


def cap_content(content: Content, tokens: int) -> Content:
    """The content itself if it fits. Otherwise the ends of its text, and the images that there is room for."""
    if estimate_content(content) <= tokens:
        return content
    texts = [block.text for block in content if isinstance(block, Text)]
    images = [block for block in content if isinstance(block, Image)]
    kept = images[: tokens * 3 // 4 // IMAGE_TOKENS]
    if len(kept) < len(images):
        texts.append(f"[{len(images) - len(kept)} of {len(images)} images left out: there is no room for them.]")
    return (Text(cap_text("\n".join(texts), tokens - IMAGE_TOKENS * len(kept))), *kept)


def equal_share(sizes: Sequence[int], room: int) -> int:
    """The size to which the largest of some things must be cut for all of them to fit."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - done)):
            return share
        room -= size
    return max(sizes, default=0)


def result_tokens(window: int) -> int:
    """The most that one tool result may take. Logs and code are denser than the estimate, so this is about 30%."""
    return min(window // 4, MAX_RESULT_TOKENS)


def cap_tool_result(content: Content, window: int) -> Content:
    return cap_content(content, result_tokens(window))
