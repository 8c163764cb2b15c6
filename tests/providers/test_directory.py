import pytest

from clawtrio.config.load import load_config
from clawtrio.errors import InvalidRequest, ModelError
from clawtrio.http import HttpClient
from clawtrio.providers.catalog import PROVIDERS, known_models
from clawtrio.providers.models import Models
from tests.support.asking import open_asker
from tests.support.model_servers import open_model_server

LOCAL = {"baseUrl": "http://127.0.0.1:1/v1", "models": [{"id": "Qwen/Qwen3", "contextWindow": 32_000}]}


@pytest.fixture
def models_of(tmp_path):
    def models_of(defaults=None, providers=None, environ=None, own=None):
        settings = {"agents": {"defaults": defaults or {}}, "models": {"providers": providers or {"Local": LOCAL}}}
        config = load_config(tmp_path, settings, environ or {})
        return Models(config, int, own or {}, HttpClient({})), config.agent("main")

    return models_of


@pytest.mark.parametrize(
    ("ref", "meant"),
    [
        (" Anthropic/Claude-Sonnet-5 ", "anthropic/claude-sonnet-5"),
        ("gpt-6-sol", "openai/gpt-6-sol"),
        ("local/qwen/qwen3", "local/Qwen/Qwen3"),
        ("qwen/qwen3", "local/Qwen/Qwen3"),
        ("CLAUDE-NEXT", "anthropic/claude-next"),
        ("openrouter/auto", "openrouter/openrouter/auto"),
        ("ollama/small", "ollama/small"),
        ("mine/Anything", "mine/Anything"),
    ],
)
def test_names(models_of, ref, meant):
    model = {"primary": "anthropic/claude-next", "fallbacks": ["openrouter/auto"]}
    models, agent = models_of({"model": model, "compaction": {"model": "ollama/small"}}, own={"mine": object()})
    assert models.resolve(ref, agent).ref == meant


@pytest.mark.parametrize("ref", ["", "/", "anthropic/", "anthropic/claude-sonet-5", "nobody/m", "local/m", "ollama/x"])
def test_a_model_that_does_not_exist_is_refused_with_the_choices(models_of, ref):
    models, agent = models_of()
    with pytest.raises(InvalidRequest, match=r"The choices are: local/Qwen/Qwen3\. "):
        models.resolve(ref, agent)


def test_the_allowlist_and_its_aliases(models_of):
    listed = {"anthropic/claude-opus-5": {"alias": "Opus", "params": {"maxTokens": 99}}, "local/*": {}}
    models, agent = models_of({"model": "opus", "models": listed, "params": {"temperature": 0}})
    (model,) = models.chain(agent)
    assert (model.ref, model.max_tokens, model.params["temperature"]) == ("anthropic/claude-opus-5", 99, 0)
    assert models.resolve("OPUS", agent) == model
    assert [model.ref for model in models.available(agent)] == ["anthropic/claude-opus-5", "local/Qwen/Qwen3"]
    with pytest.raises(InvalidRequest, match="not among this agent's models"):
        models.resolve("anthropic/claude-sonnet-5", agent)
    with pytest.raises(ModelError, match="not among this agent's models"):
        models.chain(agent, "anthropic/claude-sonnet-5")


def test_the_config_overrides_the_catalog_field_by_field(models_of):
    providers = {"openai": {"models": [{"id": "gpt-6-sol", "contextWindow": 500_000}]}}
    models, agent = models_of({"contextTokens": 400_000}, providers)
    model = models.resolve("gpt-6-sol", agent)
    assert (model.context_window, model.full_window, model.price.output, model.reasoning) == (
        400_000,
        500_000,
        10,
        True,
    )
    assert models.resolve("gpt-6-luna", agent).context_window == 272_000


def test_a_dated_snapshot_has_the_figures_of_its_model(models_of):
    models, agent = models_of({"model": "anthropic/claude-haiku-4-5-20251001"})
    assert [(model.id, model.price.output) for model in models.chain(agent)] == [("claude-haiku-4-5-20251001", 5)]


def test_a_chain_has_each_model_once_and_a_chosen_one_stands_alone(models_of, caplog):
    models, agent = models_of(
        {"model": {"primary": "gpt-6-sol", "fallbacks": ["no/x", "openai/gpt-6-sol", "ollama/x"]}}
    )
    assert [model.ref for model in models.chain(agent)] == ["openai/gpt-6-sol", "ollama/x"]
    assert "no/x" in caplog.text
    assert [model.ref for model in models.chain(agent, "gpt-6-luna")] == ["openai/gpt-6-luna"]


@pytest.mark.parametrize("name", [name for name, known in PROVIDERS.items() if known.default_model])
def test_an_api_key_is_enough_for_a_default_model(models_of, name):
    known = PROVIDERS[name]
    models, agent = models_of(providers={"unused": {}}, environ={"OPENAI_API_KEY": " ", known.key_variables[0]: "k"})
    (model,) = models.chain(agent)
    assert model.provider == name
    assert model in models.available(agent)
    assert model.price.output or not known_models(name)


def test_a_newcomer_is_told_how_to_set_a_model(models_of, tmp_path):
    models, agent = models_of(providers={"unused": {}})
    with pytest.raises(ModelError, match=f"ANTHROPIC_API_KEY.*{tmp_path}/.env.*openclaw.json") as caught:
        models.chain(agent)
    assert caught.value.fault == "not_found"


def test_patience(models_of):
    models, agent = models_of(providers={"local": LOCAL, "slow": LOCAL | {"timeoutSeconds": 3600}})
    refs = ["gpt-6-sol", "local/qwen/qwen3", "slow/qwen/qwen3"]
    assert [models.patience_s(models.resolve(ref, agent)) for ref in refs] == [120, 1200, 3600]


@pytest.mark.parametrize(
    ("provider", "message"),
    [
        ({"api": "bedrock-converse-stream"}, "The api 'bedrock-converse-stream' is not served"),
        ({}, "models.providers.mine.baseUrl is not set"),
        ({"baseUrl": "localhost:1"}, "must start with http"),
    ],
)
async def test_a_provider_that_cannot_be_called_says_why(tmp_path, provider, message):
    async with open_asker(tmp_path, {"models": {"providers": {"mine": provider | {"models": [{"id": "m"}]}}}}) as ask:
        with pytest.raises(ModelError, match=message):
            await ask()


async def test_a_missing_key_is_named_and_nothing_is_sent(tmp_path):
    settings = {"agents": {"defaults": {"model": "anthropic/claude-sonnet-5"}}}
    async with open_model_server() as proxy, open_asker(tmp_path, settings, {"HTTPS_PROXY": proxy.url}) as ask:
        with pytest.raises(ModelError, match=r"There is no API key\. Set ANTHROPIC_API_KEY"):
            await ask()
    assert proxy.connections == 0


def test_a_providers_limits_are_for_its_models_that_set_none(models_of):
    listed = [{"id": "a"}, {"id": "b", "contextWindow": 9000, "maxTokens": 90}]
    providers = {"local": LOCAL | {"contextWindow": 5000, "maxTokens": 50, "models": listed}}
    choice = {"primary": "local/a", "fallbacks": ["local/b", "local/unlisted", "openai/gpt-6-sol"]}
    models, agent = models_of({"model": choice}, providers | {"openai": {"contextTokens": 7000}})
    limits = [(model.context_window, model.max_tokens) for model in models.chain(agent)]
    assert limits == [(5000, 50), (9000, 90), (5000, 50), (7000, 128_000)]


def test_ollamas_port_means_its_own_api_unless_the_model_says_otherwise(models_of):
    listed = [{"id": "a"}, {"id": "b", "api": "openai-completions"}]
    local = {"baseUrl": "http://127.0.0.1:11434/v1/", "api": "openai-completions", "models": listed}
    models, agent = models_of({"model": {"primary": "local/a", "fallbacks": ["local/b"]}}, {"local": local})
    assert [model.api for model in models.chain(agent)] == ["ollama", "openai-completions"]
