"""Making Triton's interpreter compute as a GPU does, where it does not."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_cast = interpreter.InterpreterBuilder.cast_impl
_run, _call = interpreter.InterpretedFunction.run, interpreter.InterpretedFunction.__call__
_patched = set()  # the modules that a launch has reached


def cast(builder, source, target):
    """It would truncate to bfloat16, and takes no other source than float32."""
    if tl.bfloat16 not in (source.dtype.scalar, target.scalar):
        return _cast(builder, source, target)
    values = _floats(source)
    if target.scalar != tl.bfloat16:
        return _cast(builder, interpreter.TensorHandle(values, tl.float32), target)
    bits = torch.from_numpy(values).bfloat16().view(torch.uint16).numpy()
    return interpreter.TensorHandle(bits, tl.bfloat16)


def multiply(builder, left, right):
    if left.dtype.scalar != tl.bfloat16:
        return builder.binary_op(left, right, np.multiply)
    product = interpreter.TensorHandle(_floats(left) * _floats(right), tl.float32)
    return cast(builder, product, tl.bfloat16)


def dot(builder, left, right, sums, *_):
    """It would multiply bfloat16's bits as integers, and let BLAS order each sum by the shapes."""
    left, right, total = _floats(left).astype(np.float64), _floats(right), sums.data
    for at in range(0, len(right), 16):  # the depth of one matrix instruction
        total = (total + left[:, at : at + 16] @ right[at : at + 16]).astype(np.float32)
    return interpreter.TensorHandle(total, tl.float32)


def run(kernel, *arguments, **options):
    _patched.clear()
    with np.errstate(all="ignore"):  # in lanes that are masked
        return _run(kernel, *arguments, **options)


def call(function, *arguments, **options):
    """It would patch the language again at every call, which takes most of its time."""
    if function.fn.__module__ in _patched:
        return function.rewrite()(*arguments, **options)
    _patched.add(function.fn.__module__)
    return _call(function, *arguments, **options)


def _floats(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def mend():
    # Outside debug mode it would work out whether each sum overflows, and then ignore the answer.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    interpreter.InterpreterBuilder.cast_impl = cast
    interpreter.InterpreterBuilder.create_fmul = multiply
    interpreter.InterpreterBuilder.create_dot = dot
    interpreter.InterpretedFunction.run = run
    interpreter.InterpretedFunction.__call__ = call
