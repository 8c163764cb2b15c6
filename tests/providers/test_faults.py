import json

import pytest

from clawtrio.providers.faults import error_from_json, error_from_response

OVERFLOWS = [
    "prompt is too long: 213462 tokens > 200000 maximum",
    "input length and `max_tokens` exceed context limit: 198000 + 8192 > 200000",
    "Request exceeds the maximum size",
    "Your input exceeds the context window of this model",
    "This endpoint's maximum context length is 8192 tokens",
    "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)",
    "Input is too long for requested model.",
    "This model's maximum prompt length is 131072 but the request contains 537812 tokens",
    "Please reduce the length of the messages or completion",
    "prompt token count of 9000 exceeds the limit of 8192",
    "request (5031 tokens) exceeds the available context size (2048 tokens), try increasing it",
    "tokens to keep from the initial prompt is greater than the context length",
    "PROMPT TOO LONG; exceeded max context length by 4 tokens",
    "invalid params, context window exceeds limit",
    "Your request exceeded model token limit: 8192",
    "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
    "model_context_window_exceeded",
    "too many tokens",
    "the input length exceeds the context length",
    "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
    "Prompt has 9000 tokens, but the configured context size is 8192 tokens",
    "错误：上下文过长",
]


def error(status, body, headers=None):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return error_from_response(status, headers or {}, body, 1_800_000_000_000)


@pytest.mark.parametrize("message", OVERFLOWS)
def test_overflow_is_known_by_its_words_unless_the_status_says_otherwise(message):
    body = {"error": {"message": message}}
    assert [error(status, body).fault for status in (400, 500, 429, 402)] == ["overflow"] * 2 + [
        "rate_limit",
        "billing",
    ]
    assert error_from_json(body).fault == "overflow"


@pytest.mark.parametrize(
    ("status", "body", "fault"),
    [
        (400, b"", "overflow"),
        (400, {"error": {"message": "No", "metadata": {"error_type": "context_length_exceeded"}}}, "overflow"),
        (403, {"error": {"message": "No", "metadata": {"error_type": "content_policy_violation"}}}, "bad_request"),
        (403, {"error": {"message": "No", "metadata": {"error_type": "refusal"}}}, "bad_request"),
        (403, {"error": {"message": "No", "metadata": {"reasons": ["x"], "flagged_input": "y"}}}, "bad_request"),
        (403, {"error": {"message": "No", "metadata": {"error_type": "permission_denied"}}}, "auth"),
        (413, b"<html>Request Entity Too Large</html>", "overflow"),
        (400, {"error": {"message": "Rate limit?", "code": "context_length_exceeded"}}, "overflow"),
        (413, {"error": {"message": "Request too large on tokens per minute (TPM)"}}, "rate_limit"),
        (400, {"message": "Throttling error: Too many tokens, please wait"}, "rate_limit"),
        (400, {"message": "Service unavailable: too many tokens"}, "overloaded"),
        (429, {"error": {"message": "You exceeded your current quota", "code": "insufficient_quota"}}, "billing"),
        (429, {"error": {"message": "Check your billing details", "status": "RESOURCE_EXHAUSTED"}}, "rate_limit"),
        (400, {"error": {"type": "invalid_request_error", "message": "Your credit balance is too low"}}, "billing"),
        (400, [{"error": {"message": "API key not valid.", "status": "INVALID_ARGUMENT"}}], "auth"),
        (500, {"error": {"type": "api_error", "message": "prompt is too long"}}, "overflow"),
        (401, {"detail": "prompt is too long"}, "auth"),
        (404, {"error": "model 'x' not found"}, "not_found"),
        (422, {"detail": [{"msg": "field required"}]}, "bad_request"),
        (529, None, "overloaded"),
        (502, b"\xff\xfe", "overloaded"),
        (None, {"error": {"code": 429, "message": "Provider returned error"}}, "rate_limit"),
        (None, {"error": {"type": "overloaded_error", "message": "Busy"}}, "overloaded"),
        (None, {"code": "server_error", "message": "Sorry"}, "overloaded"),
        (None, {"code": "bio_policy", "message": "Flagged"}, "bad_request"),
        (None, {"error": {"message": "Something broke"}}, "unknown"),
    ],
)
def test_faults(status, body, fault):
    assert (error(status, body) if status else error_from_json(body)).fault == fault


@pytest.mark.parametrize(
    ("status", "body", "headers", "message"),
    [
        (400, {"error": {"message": "No."}}, {}, "No. (HTTP 400)"),
        (400, {"error": {"message": "Failed", "metadata": {"raw": "bad image"}}}, {}, "Failed: bad image (HTTP 400)"),
        (502, b"<h1>Bad\ngateway</h1>", {"content-type": "text/html"}, "Bad gateway (HTTP 502)"),
        (301, b"", {"location": "https://a.test"}, "The server redirects to https://a.test: check baseUrl (HTTP 301)"),
        (500, b"word " * 100_000, {}, "word " * 399 + "word… (HTTP 500)"),
    ],
    ids=range(5),
)
def test_the_providers_own_words_are_kept(status, body, headers, message):
    assert str(error(status, body, headers)) == message


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"retry-after": "7"}, {}, 7),
        ({"retry-after": "7", "retry-after-ms": "250"}, {}, 0.25),
        ({"retry-after": "Fri, 15 Jan 2027 08:00:30 GMT"}, {}, 30),
        ({"retry-after": "-1"}, {}, 0),
        ({"retry-after": "nan"}, {}, None),
        ({"retry-after": "soon"}, {}, None),
        ({}, {"error": {"message": "Quota", "details": [{"retryDelay": "12.5s"}]}}, 12.5),
        ({}, {"error": {"message": "Rate limit reached. Please try again in 11.054s. Visit"}}, 11.054),
    ],
)
def test_retry_after(headers, body, seconds):
    assert error(429, body, headers).retry_after_s == seconds
