"""psycopg is an extra, so this is asked before anything else of this package is imported."""

from importlib.util import find_spec

from clawtrio.errors import ConfigError


def require_driver() -> None:
    if find_spec("psycopg") is None:
        raise ConfigError("A database is configured, but its driver is missing: pip install 'clawtrio[postgres]'.")
