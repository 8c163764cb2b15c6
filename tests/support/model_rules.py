"""What each model API refuses in a request, and a reading of a request that is the same for all of them.

conversation = validate("anthropic-messages", body, window=4096)    # or raises Refusal
conversation = validate_request(request)                            # a clawtrio Request, already mended
"""

import base64
import hashlib
import importlib
import json
import re
from dataclasses import dataclass, field

from clawtrio.providers.models import API_MODULES
from clawtrio.providers.remote import Access, encode

CHAT, RESPONSES, ANTHROPIC, GEMINI = APIS = (
    "openai-completions",
    "openai-responses",
    "anthropic-messages",
    "google-generative-ai",
)
OLLAMA = "ollama"
IMAGE_TOKENS = 1000
EFFORTS = {
    r"grok-4\.7": ("low", "medium", "high", "xhigh"),
    r"grok-4\.3": ("none", "low", "medium", "high"),
    r"mistral-(small|medium)-latest": ("none", "high"),
    r"grok-4|magistral-.*": (),
}
"""The models that refuse any other reasoning effort."""


class Refusal(Exception):
    def __init__(self, message, code=None, *, is_overflow=False):
        super().__init__(message)
        self.code, self.is_overflow = code, is_overflow


@dataclass
class Turn:
    role: str
    """`user`, `assistant` or `tool`."""
    text: str = ""
    thinking: str = ""
    images: int = 0
    calls: list[tuple[str, dict]] = field(default_factory=list)
    """The name and the arguments of each tool call."""


@dataclass
class Conversation:
    system: str
    turns: list[Turn]
    tools: list[str]
    tokens: int = 0
    """A token is four bytes of UTF-8 here."""


def sign(model, text):
    """The signature that the fakes give to thinking. It is good only for the same model and the same text."""
    return base64.b64encode(hashlib.sha256(f"{model}:{text}".encode()).digest()).decode()


def validate(api, body, *, model=None, window=None):
    """`model` is needed for Gemini, whose body does not name it."""
    readers = {CHAT: _read_chat, RESPONSES: _read_responses, ANTHROPIC: _read_anthropic, GEMINI: _read_gemini}
    read = _read_ollama if api == OLLAMA else readers[api]
    try:
        conversation = read(body, model or body.get("model", ""))
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        raise Refusal(f"The request is malformed: {error!r}") from error
    effort = body.get("reasoning_effort") or body.get("reasoning", {}).get("effort")
    for pattern, efforts in EFFORTS.items():
        if effort and re.fullmatch(pattern, body.get("model", "")):
            need(effort in efforts, f"This model does not support the reasoning effort {effort!r}")
    need(conversation.turns, "The request must hold at least one message")
    need(len(set(conversation.tools)) == len(conversation.tools), "Tool names must be unique")
    for name in (*conversation.tools, *(name for turn in conversation.turns for name, _ in turn.calls)):
        need(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII), f"Invalid tool name {name!r}")
    size = len(conversation.system.encode()) + len(json.dumps(body.get("tools", "")))
    for turn in conversation.turns:
        size += 16 + len(f"{turn.text}{turn.thinking}{turn.calls or ''}".encode()) + 4 * IMAGE_TOKENS * turn.images
    conversation.tokens = tokens = size // 4
    if api == OLLAMA:
        window = min(window or tokens, body["options"]["num_ctx"])
    if window and tokens > window:
        message = {
            CHAT: f"This model's maximum context length is {window} tokens. However, you sent {tokens} tokens.",
            RESPONSES: "Your input exceeds the context window of this model.",
            ANTHROPIC: f"prompt is too long: {tokens} tokens > {window} maximum",
            GEMINI: f"The input token count ({tokens}) exceeds the maximum number of tokens allowed ({window}).",
            OLLAMA: "the input length exceeds the context length",
        }[api]
        raise Refusal(message, "context_length_exceeded", is_overflow=True)
    return conversation


def wire_body(request):
    """The JSON that clawtrio would post for this request."""
    module = importlib.import_module(f"clawtrio.providers.{API_MODULES[request.model.api]}")
    return json.loads(encode(module.build(request, Access("http://127.0.0.1")).body))


def validate_request(request, *, window=None):
    return validate(request.model.api, wire_body(request), model=request.model.id, window=window)


def need(condition, message):
    if not condition:
        raise Refusal(message)


def _read_openai_content(turn, content, text_type, image_type):
    if isinstance(content, str):
        turn.text += content
        return turn
    need(content, "Invalid 'content': empty array or null")
    for part in content:
        need(part["type"] in (text_type, image_type), f"Invalid content type {part['type']!r} for role {turn.role}")
        turn.text += part.get("text", "")
        if part["type"] == image_type:
            url = part["image_url"]["url"] if image_type == "image_url" else part["image_url"]
            need(re.match(r"data:image/(png|jpeg|gif|webp);base64,.", url), "Invalid image")
            turn.images += 1
    return turn


def _read_chat(body, model):
    system, turns, awaited = "", [], []
    unanswered = "An assistant message with 'tool_calls' must be followed by tool messages responding to each id"
    need(body.get("tools") != [], "Invalid 'tools': empty array")
    for at, message in enumerate(body["messages"]):
        role, content = message["role"], message.get("content")
        need(role == "tool" or not awaited, unanswered)
        if role in ("system", "developer"):
            need(at == 0, "The system message must be at the beginning")
            system = _read_openai_content(Turn(role), content, "text", None).text
            continue
        turn = Turn(role, thinking=message.get("reasoning_content") or message.get("reasoning") or "")
        if model.startswith("mistral-"):
            need(message.keys() <= {"role", "content", "tool_calls", "tool_call_id", "name"}, "Extra inputs")
            if role == "assistant" and isinstance(content, list) and content[0]["type"] == "thinking":
                turn.thinking, content = "".join(each["text"] for each in content[0]["thinking"]), content[1:] or None
        if role == "tool":
            need(message["tool_call_id"] in awaited, "Messages with role 'tool' must respond to 'tool_calls'")
            awaited.remove(message["tool_call_id"])
        need(role in ("user", "assistant", "tool") and message.get("tool_calls") != [], f"Invalid messages[{at}]")
        for call in message.get("tool_calls", ()):
            need(0 < len(call["id"]) <= 40 and call["id"] not in awaited, f"Invalid tool call id {call['id']!r}")
            awaited.append(call["id"])
            turn.calls.append((call["function"]["name"], json.loads(call["function"]["arguments"])))
        if content is not None or not turn.calls:
            _read_openai_content(turn, content, "text", "image_url" if role == "user" else None)
        turns.append(turn)
    need(not awaited, unanswered)
    return Conversation(system, turns, [tool["function"]["name"] for tool in body.get("tools", ())])


def _read_ollama(body, model):
    need(body.get("truncate") is body.get("shift") is False, "Ollama would drop what does not fit, and not say so")
    need(body["options"]["num_predict"] < body["options"]["num_ctx"], "There is no room for a prompt")
    turns = []
    for message in body["messages"]:
        need(isinstance(message["content"], str), "cannot unmarshal array into ChatRequest.messages.content")
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        need(all(isinstance(arguments, dict) for _, arguments in calls), "Value looks like object, but is a string")
        images = [base64.b64decode(image, validate=True) for image in message.get("images", ())]
        turns.append(Turn(message["role"], message["content"], message.get("thinking", ""), len(images), calls))
    system = turns.pop(0).text if turns[0].role == "system" else ""
    return Conversation(system, turns, [tool["function"]["name"] for tool in body.get("tools", ())])


def _read_responses(body, model):
    turns, awaited, ids = [], [], set()
    need(body.get("max_output_tokens", 16) >= 16, "Invalid 'max_output_tokens': below the minimum of 16")
    items = body["input"]
    for at, item in enumerate(items):
        kind = item.get("type", "message")
        if "id" in item:
            need(re.fullmatch(r"[\w-]{1,64}", item["id"]) and item["id"] not in ids, f"Invalid id {item['id']!r}")
            ids.add(item["id"])
        if kind == "function_call_output":
            need(item["call_id"] in awaited, f"No tool call found for function call output {item['call_id']}")
            awaited.remove(item["call_id"])
            turns.append(_read_openai_content(Turn("tool"), item["output"], "input_text", "input_image"))
        elif item.get("role") == "user":
            turns.append(_read_openai_content(Turn("user"), item["content"], "input_text", "input_image"))
        else:
            if not turns or turns[-1].role != "assistant":
                turns.append(Turn("assistant"))
            _read_output_item(item, items[at + 1 : at + 2], turns[-1], awaited, model)
    need(not awaited, f"No tool output found for function call {awaited}")
    return Conversation(body.get("instructions", ""), turns, [tool["name"] for tool in body.get("tools", ())])


def _read_output_item(item, following, turn, awaited, model):
    if item.get("type") == "reasoning":
        text = "".join(part["text"] for part in item["summary"])
        need(item.get("encrypted_content"), f"Item with id '{item['id']}' not found: `store` is false")
        need(item["encrypted_content"] == sign(model, text), "The encrypted content could not be verified")
        is_followed = following and following[0].get("id")
        need(is_followed, f"Item '{item['id']}' of type 'reasoning' was provided without its required following item")
        turn.thinking += text
    elif item.get("type") == "function_call":
        need(re.fullmatch(r"[\w-]{1,64}", item["call_id"]) and item["call_id"] not in awaited, "Invalid 'call_id'")
        need(item.get("id", "fc").startswith("fc"), "Invalid 'id': expected one that begins with 'fc'")
        awaited.append(item["call_id"])
        turn.calls.append((item["name"], json.loads(item["arguments"])))
    else:
        need(item["role"] == "assistant", f"Invalid role {item['role']!r}")
        _read_openai_content(turn, item["content"], "output_text", None)


def _read_anthropic(body, model):
    turns, awaited, ids = [], [], set()
    messages, thinking = body["messages"], body.get("thinking", {})
    need(body["max_tokens"] > 0, "max_tokens: must be positive")
    for at, message in enumerate(messages):
        role, blocks = message["role"], message["content"]
        blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
        need(role == ("user", "assistant")[at % 2], "messages: roles must alternate, starting with user")
        need(blocks, f"messages.{at}: all messages must have non-empty content")
        results, blocks = blocks[: len(awaited)], blocks[len(awaited) :]
        answered = sorted(block.get("tool_use_id", "") for block in results)
        need(answered == sorted(awaited), f"messages.{at}: `tool_use` ids were found without `tool_result` blocks")
        turns += [_read_anthropic_blocks(Turn("tool"), result["content"], model) for result in results]
        if blocks:
            turns.append(_read_anthropic_blocks(Turn(role), blocks, model))
        awaited = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for call_id in awaited:
            need(re.fullmatch(r"[a-zA-Z0-9_-]+", call_id), "tool_use.id: should match pattern '^[a-zA-Z0-9_-]+$'")
            need(call_id not in ids, "`tool_use` ids must be unique")
            ids.add(call_id)
    need(len(messages) % 2, "The conversation must end with a user message")
    always_thinks = re.search("claude-(fable|mythos|(opus|sonnet)-5-[5-9])", model)
    need(not always_thinks or thinking.get("type") != "disabled", "thinking.type.disabled is not supported")
    if thinking.get("type") == "enabled":
        need(1024 <= thinking["budget_tokens"] < body["max_tokens"], "`max_tokens` must be greater than the budget")
        need("temperature" not in body, "`temperature` may only be set to 1 when thinking is enabled")
        start = len(messages) - 1
        while start and any(block["type"] == "tool_result" for block in messages[start]["content"]):
            start -= 2
        for opening in messages[start + 1 : start + 2]:
            need("thinking" in opening["content"][0]["type"], "Expected `thinking` or `redacted_thinking`")
    marked = [*body.get("system", ()), *body.get("tools", ()), *(b for m in messages for b in m["content"])]
    need(sum("cache_control" in block for block in marked) <= 4, "A maximum of 4 blocks with cache_control")
    need(all(tool["input_schema"]["type"] == "object" for tool in body.get("tools", ())), "input_schema.type")
    system = _read_anthropic_blocks(Turn("system"), body.get("system", ()), model).text
    return Conversation(system, turns, [tool["name"] for tool in body.get("tools", ())])


def _read_anthropic_blocks(turn, blocks, model):
    for block in blocks:
        kind = block["type"]
        if kind == "text":
            need(block["text"].strip(), "text content blocks must contain non-whitespace text")
            turn.text += block["text"]
        elif kind == "image" and turn.role != "assistant":
            need(re.fullmatch("image/(png|jpeg|gif|webp)", block["source"]["media_type"]), "Invalid media_type")
            need(len(block["source"]["data"]) <= 5 * 2**20, "image exceeds 5 MB maximum")
            turn.images += 1
        elif kind == "tool_use" and turn.role == "assistant":
            need(isinstance(block["input"], dict), "tool_use.input: Input should be a valid dictionary")
            turn.calls.append((block["name"], block["input"]))
        elif kind == "thinking" and turn.role == "assistant":
            need(block["signature"] == sign(model, block["thinking"]), "Invalid `signature` in `thinking` block")
            need(block is not blocks[-1], "The final block in an assistant message cannot be `thinking`")
            turn.thinking += block["thinking"]
        else:
            need(kind == "redacted_thinking" and block["data"], f"unexpected `{kind}` block")
    return turn


def _read_gemini(body, model):
    turns, awaited, unsigned = [], [], False
    for content in body["contents"]:
        role, parts = content["role"], content["parts"]
        need(role in ("user", "model") and parts, "contents.parts must not be empty, and role is user or model")
        responses = [part["functionResponse"] for part in parts if "functionResponse" in part]
        need(
            [response["name"] for response in responses] == awaited,
            "Please ensure that the number of function response parts is equal to the number of function call parts",
        )
        for response in responses:
            turns.append(Turn("tool", "".join(response["response"].values()), images=len(response.get("parts", ()))))
        if responses:
            turns[-1].images += len(parts) - len(responses)
        else:
            need(role == "user" or (turns and turns[-1].role != "assistant"), "A model turn must follow a user turn")
            turns.append(_read_gemini_parts(Turn("user" if role == "user" else "assistant"), parts, model))
            unsigned = unsigned and role == "model"  # Only the calls since the user last spoke are checked.
        calls = [part for part in parts if "functionCall" in part]
        awaited = [call["functionCall"]["name"] for call in calls]
        unsigned = unsigned or bool(calls and "thoughtSignature" not in calls[0])
    need(not turns or turns[-1].role != "assistant", "Please ensure that requests end with a user role")
    need(not unsigned or "gemini-2" in model, "Function call is missing a thought_signature in functionCall parts")
    declarations = [item for tool in body.get("tools", ()) for item in tool["functionDeclarations"]]
    for declaration in declarations:
        if "parameters" in declaration:
            need(declaration["parameters"].get("properties"), "parameters.properties: should be non-empty")
            check_gemini_schema(declaration["parameters"])
    system = "".join(part["text"] for part in body.get("systemInstruction", {}).get("parts", ()))
    return Conversation(system, turns, [declaration["name"] for declaration in declarations])


def _read_gemini_parts(turn, parts, model):
    for part in parts:
        good = (None, sign(model, ""), "skip_thought_signature_validator")
        need(part.get("thoughtSignature") in good, "Corrupted thought signature.")
        if "functionCall" in part:
            turn.calls.append((part["functionCall"]["name"], dict(part["functionCall"]["args"])))
        elif "inlineData" in part:
            turn.images += 1
        elif part.get("thought"):
            turn.thinking += part["text"]
        else:
            need(part["text"], "Unable to submit request because it must have a text parameter")
            turn.text += part["text"]
    return turn


_SCHEMA_FIELDS = re.compile(
    "anyOf|default|description|enum|example|format|items|(max|min)(Items|Length|Properties|imum)|nullable|pattern"
    "|properties|propertyOrdering|required|title|type"
)


def check_gemini_schema(schema):
    for name in schema:
        need(_SCHEMA_FIELDS.fullmatch(name), f'Invalid JSON payload received. Unknown name "{name}"')
    kind = schema.get("type", "object")
    need(kind in ("string", "number", "integer", "boolean", "array", "object", "null"), f"Invalid type {kind!r}")
    need(kind != "array" or "items" in schema, "items: missing field")
    need(all(isinstance(value, str) for value in schema.get("enum", ())), "enum: only allowed for STRING type")
    need(set(schema.get("required", ())) <= set(schema.get("properties", ())), "required: property is not defined")
    for child in (
        *schema.get("properties", {}).values(),
        *schema.get("anyOf", ()),
        *filter(None, [schema.get("items")]),
    ):
        check_gemini_schema(child)
