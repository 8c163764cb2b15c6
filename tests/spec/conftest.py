from tests.automation.conftest import real_time_world  # noqa: F401 (here `world` has background work too)
