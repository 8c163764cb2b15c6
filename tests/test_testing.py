import pytest

import clawtrio
from clawtrio.testing import ScriptedModel


def checks_the_prompt(request):
    assert "pirate" in request.system, "no pirate"
    return "Arr."


@pytest.mark.parametrize(
    ("step", "reason"),
    [(checks_the_prompt, "no pirate"), (lambda request: None, "not None"), ({"text": "Hi."}, "not {'text'")],
)
async def test_a_retry_does_not_hide_a_mistake_in_the_script(tmp_path, step, reason):
    async with clawtrio.open_engine(tmp_path, model=ScriptedModel(step, otherwise="Fine.")) as engine:
        outcome = await (await engine.submit("main", "Hello")).outcome()
    assert outcome.status == "failed"
    assert reason in outcome.reason
