"""Converting and running models with mlx-lm."""

import numpy as np


def convert(folder, out, bits, group_size=64, mode="affine"):
    import mlx_lm

    options = {"q_bits": bits, "q_group_size": group_size, "q_mode": mode}
    mlx_lm.convert(str(folder), str(out), quantize=bool(bits), **options)
    return out


def mlx_logits(folder, tokens):
    """In float32, so that only the reading of the weights is compared."""
    import mlx.core as mx
    import mlx_lm

    mx.disable_compile()  # which would call a C++ compiler
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([tokens]))[0])
