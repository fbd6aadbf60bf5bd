"""Named keys and certificates, made as an operator would make them."""

import subprocess

from click.testing import CliRunner

from plancha.cli import plancha


def keys(path, *arguments):
    command = ["keys", *map(str, arguments), "--keys-file", str(path)]
    result = CliRunner().invoke(plancha, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


def add_key(path, name, *flags):
    """Returns its headers."""
    return {"authorization": f"Bearer {keys(path, 'add', name, *flags)}"}


def write_certificate(key, certificate):
    command = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes
        -subj /CN=test -addext subjectAltName=IP:127.0.0.1"""
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True)
