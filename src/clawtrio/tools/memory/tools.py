"""The tools `memory_search` and `memory_get`."""

from typing import TYPE_CHECKING, Annotated, Any, Final

import trio

from clawtrio.config.resolved import Config
from clawtrio.storage.api import Storage
from clawtrio.tools.api import Content, ToolContext
from clawtrio.tools.function import builtin_tool
from clawtrio.tools.schema import UNLISTED
from clawtrio.tools.workspace import explaining

if TYPE_CHECKING:
    from clawtrio.tools.memory.recall import Recall

_MAX_RESULTS: Final = 30
_LINES: Final = 120


class MemoryTools:
    def __init__(self, config: Config, storage: Storage) -> None:
        self._config, self._storage = config, storage
        self._indexing = trio.Lock()
        self.tools = (builtin_tool(self.memory_search, "memory"), builtin_tool(self.memory_get, "memory"))

    async def memory_search(
        self,
        context: ToolContext,
        query: str,
        max_results: int = 6,
        corpus: Annotated[str, UNLISTED] = "all",
        min_score: Annotated[Any, UNLISTED] = None,
    ) -> str:
        """Search by keywords in MEMORY.md, memory/ and the parts of this conversation that you can no longer see."""
        recall = await self._recall(context, corpus)
        while True:
            async with self._indexing:  # In steps, so that one long transcript keeps no other session waiting.
                if not await trio.to_thread.run_sync(recall.catch_up, abandon_on_cancel=True):
                    break
            context.progress("Indexing earlier messages.\n")
        limit = min(max(max_results, 1), _MAX_RESULTS)
        return await trio.to_thread.run_sync(recall.search, query, limit, abandon_on_cancel=True)

    async def memory_get(
        self,
        context: ToolContext,
        path: str,
        from_: int = 0,
        lines: int = _LINES,
        corpus: Annotated[Any, UNLISTED] = None,
    ) -> Content:
        """Read a note, or a message that memory_search found (with its #id) and those around it."""
        with explaining(path):
            recall = await self._recall(context, "all")
            count = lines if lines > 0 else _LINES
            return await trio.to_thread.run_sync(recall.get, path.strip(), from_, count, abandon_on_cancel=True)

    async def _recall(self, context: ToolContext, corpus: str) -> "Recall":
        transcripts = {} if corpus == "memory" else await self._storage.transcripts_of(context.row)

        def make() -> "Recall":
            from clawtrio.tools.memory.recall import Recall

            return Recall(self._config, context, transcripts, has_notes=corpus != "sessions")

        return await trio.to_thread.run_sync(make)
