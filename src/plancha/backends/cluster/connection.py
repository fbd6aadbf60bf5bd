"""Joining a Ray cluster, or starting one that keeps to this machine."""

import atexit
import logging
import os
import secrets
import site
import sys
import tempfile
from pathlib import Path

from plancha.errors import ModelError, first_line

_LOCAL_SETTINGS = {"include_dashboard": False, "object_store_memory": 1 << 29}
# The variables that a Ray of our own was started without.
displaced: dict[str, str] = {}


def private_ray_environment(home: Path) -> dict[str, str]:
    """For a Ray that listens on loopback, wants a token, and contacts nobody.

    Even with its reports off, Ray asks the clouds' metadata addresses where it is, unless it finds
    a cluster's config in its home.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def connect(address: str | None) -> None:
    """A program that has already called ray.init keeps its own cluster."""
    address = address or os.environ.get("RAY_ADDRESS")
    if not (address or _is_connected()):
        displaced["HOME"] = str(Path.home())
        home = tempfile.TemporaryDirectory(prefix="plancha-ray-")
        atexit.register(home.cleanup)
        os.environ |= private_ray_environment(Path(home.name))  # much is read on import
        if constants := sys.modules.get("ray._private.ray_constants"):  # it has been already
            vars(constants)["ENABLE_RAY_CLUSTER"] = False
    import ray

    try:
        if not ray.is_initialized():
            own = {} if address else _LOCAL_SETTINGS
            ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **own)
    except Exception as error:  # Ray has no one kind for this
        raise ModelError(
            f"cannot use Ray at {address or 'localhost'}: {first_line(error)}"
        ) from error
    finally:
        os.environ |= displaced


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()
