"""`plancha rm`."""

from dataclasses import replace

import click

from plancha.cli.options import store_flags
from plancha.errors import PlanchaError, brief, first_line
from plancha.files import user_path
from plancha.progress import format_bytes


@click.command()
@click.argument("models", nargs=-1, required=True)
@store_flags
def rm(models: tuple[str, ...], download_dir: str | None, models_dir: str | None) -> None:
    """Delete MODELS from the Hub's cache: a repository, or REPOSITORY:QUANT for one GGUF file.

    Other programs that use that cache lose them too.
    """
    for name in models:
        try:
            freed = _remove(name, download_dir, models_dir)
        except OSError as error:
            raise PlanchaError(f"cannot remove {name}: {first_line(error)}") from error
        click.echo(f"Removed {name}, which freed {format_bytes(freed)}")


def _remove(name: str, download_dir: str | None, models_dir: str | None) -> int:
    from huggingface_hub import constants, scan_cache_dir

    from plancha.weights.catalog import local_models, matching

    known = {each.name: each for each in local_models(models_dir, download_dir)}
    model = known.get(matching(name, known) or "")
    if model and model.home != "hub":
        remedy = (
            f"`ollama rm {model.name}` removes it"
            if model.home == "ollama"
            else f"it is {model.path}"
        )
        raise PlanchaError(f"{name} is not in the Hub's cache, so it is left alone; {remedy}")
    root = user_path(download_dir or constants.HF_HUB_CACHE)
    cache = scan_cache_dir(root) if root.is_dir() else None
    repository = model.name.partition(":")[0] if model else name
    own = [
        x
        for x in (cache.repos if cache else ())
        if (x.repo_type, x.repo_id) == ("model", repository)
    ]
    if not (cache and own):
        raise PlanchaError(f"there is no model {brief(name)} here; `plancha list` shows them")
    # Another repository may have the same commit.
    cache, revisions = replace(cache, repos=frozenset(own)), own[0].revisions
    if model and model.is_gguf:
        paths = {path.parent.resolve() / path.name for path in model.files}
        files = [file for each in revisions for file in each.files if file.file_path in paths]
        deletion = cache.delete_files(*files)
    else:
        deletion = cache.delete_revisions(*(each.commit_hash for each in revisions))
    deletion.execute()
    return deletion.expected_freed_size
