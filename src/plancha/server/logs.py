"""Events in the log, as text or JSON. Either way an event is one line, whatever its values hold."""

import json
import logging
import re
from datetime import UTC, datetime

logger = logging.getLogger(__name__)

_BARE = re.compile(r"[\w./:@+-]+", re.ASCII)
_MAX_CHARACTERS = 300


def log_event(event: str, level: int = logging.INFO, **given: object) -> None:
    fields = {
        name: value[:_MAX_CHARACTERS] if isinstance(value, str) else value
        for name, value in given.items()
        if value is not None
    }
    pairs = (f"{name}={_quoted(value)}" for name, value in fields.items())
    line = " ".join([_timestamp(), event, *pairs])
    logger.log(level, "%s", line, extra={"fields": {"event": event} | fields})


def use_json() -> None:
    """For every library's lines."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.getLogger("plancha").handlers.clear()
    logging.getLogger().handlers[:] = [handler]
    logging.captureWarnings(capture=True)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", None) or {"message": super().format(record)}
        return json.dumps({"time": _timestamp(), "level": record.levelname.lower()} | fields)


def _quoted(value: object) -> str:
    return value if isinstance(value, str) and _BARE.fullmatch(value) else json.dumps(value)


def _timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
