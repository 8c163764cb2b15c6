import pytest

from clawtrio import keys
from clawtrio.errors import InvalidRequest


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("", "agent:main:main"),
        (" MAIN\n", "agent:main:main"),
        ("Other", "agent:main:other"),
        ("cron:Nightly", "agent:main:cron:nightly"),
        ("hook:1f2e", "agent:main:hook:1f2e"),
        ("Global", "global"),
        ("unknown", "unknown"),
        ("Agent:Work:Telegram:Group:-100:Topic:7", "agent:work:telegram:group:-100:topic:7"),
        ("agent:main:Signal:Group:Ab/Cd+E=", "agent:main:signal:group:Ab/Cd+E="),
        ("Matrix:Channel:!Room:example.org:thread:$Ev", "agent:main:matrix:channel:!Room:example.org:thread:$Ev"),
        ("agent:../../etc:main", "agent:etc:main"),
    ],
)
def test_a_key_has_one_stored_form(written, stored):
    assert keys.canonical_key(written) == stored
    assert keys.canonical_key(stored) == stored


def test_a_bare_key_belongs_to_the_default_agent():
    assert keys.canonical_key("main", "work") == keys.main_key("work") == "agent:work:main"
    assert keys.agent_of("global", "work") == "work"
    assert keys.agent_of("agent:home:main", "work") == "home"


@pytest.mark.parametrize("key", ["agent:main", "agent::x", "agent:main:", "a\nb", "a\0b", "\ud83d", "x" * 513])
def test_a_malformed_key_is_refused(key):
    with pytest.raises(InvalidRequest):
        keys.canonical_key(key)


@pytest.mark.parametrize(
    ("name", "stored"),
    [(" Work_2 ", "work_2"), ("My Agent!", "my-agent"), ("..", "main"), ("", "main"), ("a" * 70, "a" * 64)],
)
def test_an_agent_id_is_a_safe_folder_name(name, stored):
    assert keys.agent_id(name) == stored


@pytest.mark.parametrize(
    ("name", "kind", "thread"),
    [
        ("main", "direct", None),
        ("telegram:direct:5", "direct", None),
        ("telegram:group:-1", "group", None),
        ("discord:channel:9", "group", None),
        ("slack:room:9", "group", None),
        ("telegram:group:-1:topic:7", "thread", "7"),
        ("slack:channel:9:thread:1:thread:2", "thread", "2"),
    ],
)
def test_a_key_tells_its_kind_of_chat(name, kind, thread):
    key = f"agent:group:{name}"
    assert (keys.name_of(key), keys.chat_kind(key), keys.thread_of(key)) == (name, kind, thread)
