"""`plancha ps`."""

from datetime import UTC, datetime

import click

from plancha.errors import PlanchaError
from plancha.progress import format_bytes

DEFAULT_URL = "http://127.0.0.1:8000"
_YEAR_SECONDS = 365 * 24 * 3600


@click.command()
@click.option("--url", default=DEFAULT_URL, help="Of the server.")
@click.option("--api-key", envvar="VLLM_API_KEY", show_envvar=True, help="If the server needs one.")
def ps(url: str, api_key: str | None) -> None:
    """List the models that a running server has in memory."""
    from plancha.toolkit.display import print_table
    from plancha.toolkit.endpoint import Server

    listing = Server(url, api_key, prefix="/api").get("/ps")
    try:
        rows = [
            [
                str(each["name"]),
                format_bytes(each["size"]),
                str(each.get("context_length", "")),
                str(each.get("requests", "")),
                _time_left(each["expires_at"]),
            ]
            for each in listing["models"]
        ]
    except (LookupError, TypeError, ValueError) as error:
        raise PlanchaError(f"{url} gave no list of models") from error
    print_table("", ["Name", "Memory", "Context", "Requests", "Stays for"], rows)


def _time_left(end: str) -> str:
    seconds = max(0, int((datetime.fromisoformat(end) - datetime.now(UTC)).total_seconds()))
    return "ever" if seconds > _YEAR_SECONDS else f"{seconds // 60} min {seconds % 60} s"
