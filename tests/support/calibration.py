"""KV calibrations, from random tokens."""

from plancha.tuning.kv_compare import calibrate
from tests.support.loading import load_generator
from tests.support.models import random_tokens


def write_calibration(model, path, tokens=512, **options):
    engine = load_generator(model, kv_statistics=True, **options).engine
    path.write_bytes(calibrate(engine, random_tokens(tokens), tokens).to_bytes())
    return path
