"""Turns a plain typed function into a tool."""

from __future__ import annotations

import dataclasses
import inspect
import json
import math
import re
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, Final, get_args, get_type_hints, overload

import msgspec
import trio

from clawtrio.errors import InvalidRequest, ToolError
from clawtrio.messages import Image, Text
from clawtrio.tools.api import Content, Tool, ToolContext
from clawtrio.tools.schema import object_schema

Function = Callable[..., Any]

_THREADS_PER_TOOL: Final = 40


@overload
def tool(
    function: Function,
    *,
    name: str | None = None,
    description: str | None = None,
    owner_only: bool = True,
    sequential: bool = False,
) -> Tool: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, owner_only: bool = True, sequential: bool = False
) -> Callable[[Function], Tool]: ...
def tool(
    function: Function | None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    owner_only: bool = True,
    sequential: bool = False,
) -> Tool | Callable[[Function], Tool]:
    """Make a tool of a function, sync or async. Its docstring and annotations are what the model is shown.

    A parameter annotated `ToolContext` is filled in by the engine. A sync function runs in a thread.
    """
    make = partial(_make, name=name, description=description, owner_only=owner_only, sequential=sequential)
    return make if function is None else make(function)


def builtin_tool(function: Function, group: str, *, owner_only: bool = True, sequential: bool = False) -> Tool:
    """A tool in OpenClaw's style: it has a policy group, and the parameter `yield_ms` is spelled `yieldMs`."""
    return _make(function, groups=(group,), spell=_camel_case, owner_only=owner_only, sequential=sequential)


def _camel_case(name: str) -> str:
    return re.sub(r"_(.?)", lambda found: found[1].upper(), name)


def _make(
    function: Function,
    *,
    name: str | None = None,
    description: str | None = None,
    spell: Callable[[str], str] = str,
    **options: Any,
) -> Tool:
    written = _as_written(function)
    _check_callable(function, written)
    name = name or written.__name__
    try:
        signature = _Signature(function, spell)
    except (NameError, TypeError) as error:
        raise InvalidRequest(f"The parameters of the tool {name!r} cannot be described: {error}") from error
    threaded = not (inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(written))
    invoke = _in_thread(function) if threaded else function

    async def run(arguments: dict[str, Any], context: ToolContext) -> Content:
        bound = signature.bind(arguments, _ThreadContext(context) if threaded else context)
        return _as_content(await invoke(*bound.args, **bound.kwargs))

    return Tool(
        name=name,
        description=description or inspect.getdoc(written) or "",
        parameters=signature.schema,
        run=run,
        threaded=threaded,
        **options,
    )


def _as_written(function: Function) -> Function:
    """The function that has the name, the docstring and the annotations."""
    if isinstance(function, partial):
        return _as_written(function.func)
    return function if inspect.isroutine(function) else type(function).__call__


def _check_callable(function: Function, written: Function) -> None:
    """Refuse now what would otherwise be offered to the model, and be useless at each call."""
    if not callable(function) or inspect.isclass(function):
        raise InvalidRequest(f"The tool {function!r} is not a function.")
    if inspect.isgeneratorfunction(written) or inspect.isasyncgenfunction(written):
        raise InvalidRequest(f"The tool {written.__name__!r} must return its result, not yield it.")
    if inspect.isfunction(function) and [*inspect.signature(function).parameters][:1] == ["self"]:
        raise InvalidRequest(f"A tool is the method of an instance, not of a class: tool(desk.{written.__name__}).")


class _Signature:
    """A function's parameters, as a schema and as a check of the model's arguments."""

    def __init__(self, function: Function, spell: Callable[[str], str]) -> None:
        self._signature = inspect.signature(function)
        self._hints = get_type_hints(_as_written(function), include_extras=True)
        self._for_context: list[str] = []
        self._for_model: dict[str, inspect.Parameter] = {}
        preset = function.keywords if isinstance(function, partial) else {}
        for name, parameter in self._signature.parameters.items():
            hint = self._hints.setdefault(name, Any)
            if hint is ToolContext or ToolContext in get_args(hint):
                self._for_context.append(name)
            elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and name not in preset:
                self._for_model[spell(name)] = parameter.replace(annotation=hint)
        self.schema = object_schema(self._for_model)

    def bind(self, arguments: dict[str, Any], context: object) -> inspect.BoundArguments:
        bound = self._signature.bind_partial()
        bound.arguments.update(dict.fromkeys(self._for_context, context))
        faults = [f"`{name}` is not a parameter" for name in arguments if name not in self._for_model]
        for name, parameter in self._for_model.items():
            optional, value = parameter.default is not parameter.empty, arguments.get(name)
            if name not in arguments:
                faults += [] if optional else [f"`{name}` is missing"]
                continue
            try:
                bound.arguments[parameter.name] = _convert(value, parameter.annotation)
            except msgspec.ValidationError as error:
                if value is not None or not optional:  # Many models write null for what they mean to leave out.
                    faults.append(f"`{name}`: {error}")
        if faults:
            expected = ", ".join(self.schema["properties"]) or "none"
            raise ToolError(f"Invalid arguments: {'; '.join(faults)}. The parameters are: {expected}.")
        bound.apply_defaults()
        return bound


def _convert(value: Any, hint: Any) -> Any:
    """Check a value. One that fits as it is stays so; else "5" may stand for 5, as small models write it."""
    try:
        converted = msgspec.convert(value, hint, str_keys=True)
    except msgspec.ValidationError:
        converted = msgspec.convert(value, hint, strict=False)
        # It would pass a check such as `amount > limit`.
        if any(isinstance(part, float) and math.isnan(part) for part in _parts(converted)):
            raise msgspec.ValidationError("Expected a number, got NaN") from None
    # msgspec leaves a dataclass's default on the class, where neither `vars` nor its own encoder finds it.
    for part in _parts(converted):
        for name, each in _fields(part).items():
            object.__setattr__(part, name, each)
    return converted


def _parts(value: Any) -> Iterator[Any]:
    """A value and everything in it."""
    yield value
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.astuple(value)
    if not isinstance(value, list | tuple | set | frozenset):
        value = (value if isinstance(value, dict) else _fields(value)).values()
    for each in value:
        yield from _parts(each)


def _fields(value: Any) -> dict[str, Any]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {field.name: getattr(value, field.name) for field in fields if field.init}


def _in_thread(function: Function) -> Callable[..., Awaitable[Any]]:
    # A limiter of its own, so that a tool which hangs cannot use up the threads that storage needs.
    limiter = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("threads of a tool", None)

    async def invoke(*args: Any, **kwargs: Any) -> Any:
        if limiter.get() is None:
            limiter.set(trio.CapacityLimiter(_THREADS_PER_TOOL))
        # A decorator can make an async function look sync, and Trio takes no bare coroutine from a thread.
        [result] = await trio.to_thread.run_sync(
            lambda: [function(*args, **kwargs)], abandon_on_cancel=True, limiter=limiter.get()
        )
        return await result if inspect.isawaitable(result) else result

    return invoke


class _ThreadContext:
    """A `ToolContext` whose `progress` may be called from the tool's thread."""

    def __init__(self, context: ToolContext) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def progress(self, text: str) -> None:
        if trio.lowlevel.in_trio_task():
            self._context.progress(text)
        else:
            trio.from_thread.check_cancelled()
            trio.from_thread.run_sync(self._context.progress, text)


def _as_content(result: Any) -> Content:
    if result is None:
        return ()
    if isinstance(result, str):
        return (Text(result),)
    blocks = result if isinstance(result, (list, tuple)) else (result,)
    if blocks and all(isinstance(block, (Text, Image)) for block in blocks):
        return tuple(blocks)
    # The call has had its effect by now, so a value with no JSON form is shown as text and is no failure.
    try:
        return (Text(json.dumps(msgspec.to_builtins(result, enc_hook=str, str_keys=True), ensure_ascii=False)),)
    except (TypeError, RecursionError):
        return (Text(str(result)),)
