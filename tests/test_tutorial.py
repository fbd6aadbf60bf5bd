"""Runs the tutorial's own commands and code, and compares what they print with what it shows."""

import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

from tests.support.servers import launched

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
SHOWN_URL = "http://127.0.0.1:8000"


def steps():
    """Each block's language and source, with the output that is shown after it."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    (_, install), *blocks = blocks
    assert "pip install" in install  # which tests/system/test_install.py covers
    assert {language for language, _ in blocks[1::2]} == {"text"}
    return [(*code, shown) for code, (_, shown) in zip(blocks[::2], blocks[1::2], strict=True)]


def shows(shown, printed):
    pattern = ".*".join(map(re.escape, shown.strip().split("...")))
    return re.fullmatch(pattern, printed.strip(), re.DOTALL)


def run_shell(source):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.check_output(
        ["bash", "-eo", "pipefail", "-c", source],
        env=os.environ | {"PATH": path},
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_python(source, session):
    with redirect_stdout(io.StringIO()) as printed:
        exec(source, session)
    return printed.getvalue()


def test_every_step_prints_what_the_tutorial_shows(small_model):
    (_, serve, start_up), *rest = steps()
    program, command, *arguments = shlex.split(serve)
    assert (program, command) == ("plancha", "serve") and len(rest) >= 8
    with launched(*arguments) as (url, _, log):
        assert shows("..." + start_up.replace(SHOWN_URL, url), log), log
        session = {}
        for language, source, shown in rest:
            source = source.replace(SHOWN_URL, url)
            printed = run_shell(source) if language == "sh" else run_python(source, session)
            assert shows(shown, printed), f"{source}\nprinted:\n{printed}"


def test_other_output_is_not_accepted():
    assert shows("24 of ... cached\n", "24 of 276 were cached")
    assert not shows("24 of ... cached\n", "124 of 276 were cached")
