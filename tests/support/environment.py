"""Keeps the tests on the CPU, even beside a GPU. It must be imported before Triton is."""

import os

os.environ["PLANCHA_NO_GPU"] = "1"
os.environ["TRITON_INTERPRET"] = "1"
