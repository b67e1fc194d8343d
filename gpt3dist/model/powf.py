"""fp32 powers with the rounding of torch's CPU kernel, which RoPE frequencies are held to.

torch computes whole blocks of a tensor with SLEEF's `powf` and the remainder with the C library's.
The two differ in the last bit of about one power in fifty.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]  # always fp32

_BLOCK = 32  # two AVX-512 vectors; fixed, so that every rank gets the same table
# SLEEF's minimax coefficients, highest power first.
_LOG_SERIES = (0.240320354700088501, 0.285112679004669189, 0.400007992982864380)
_LOG_CUBIC = 0.66666662693023681641 + 3.69183861259614332e-09
_EXP_SERIES = (
    0.00136324646882712841,
    0.00836596917361021042,
    0.0416710823774337769,
    0.166665524244308472,
    0.499999850988388062,
)


def powf(bases: Floats, exponents: Floats) -> Floats:
    """[bases, exponents]: each row is torch's `base ** exponents`, for a positive base."""
    blocked = len(exponents) // _BLOCK * _BLOCK
    # NumPy's scalars call the C library, where its arrays have vector code of their own.
    rest = np.array([[base**y for y in exponents[blocked:]] for base in bases], np.float32)
    return np.hstack([_exp(_log(bases)[:, None] * exponents[:blocked]), rest])


# fp64 stands in for SLEEF's pairs of floats. The series, evaluated in fp32, decide the last bit.


def _log(values: Floats) -> NDArray[np.float64]:
    exponent = np.frexp(values * np.float32(1 / 0.75))[1] - 1
    mantissa = np.ldexp(values, -exponent)  # from 0.75 to 1.5
    x = (mantissa.astype(np.float64) - 1) / (mantissa.astype(np.float64) + 1)
    series = _horner(_LOG_SERIES, np.square((mantissa - 1) * (1 / (mantissa + 1))))
    return exponent * math.log(2) + 2 * x + x**3 * (x * x * series + _LOG_CUBIC)


def _exp(values: NDArray[np.float64]) -> Floats:
    exponent = np.rint(values.astype(np.float32) * np.float32(1 / math.log(2)))
    # ln 2 in two fp32 parts, of which the first multiplies exactly.
    x = values - exponent * np.float32(0.693145751953125)
    x -= exponent * np.float32(1.428606765330187e-06)
    result = 1 + x + x * x * _horner(_EXP_SERIES, x.astype(np.float32))
    return np.ldexp(result.astype(np.float32), exponent.astype(np.int32))


def _horner(coefficients: tuple[float, ...], x: Floats) -> Floats:
    """With fused multiply-adds, which round once."""
    total = np.zeros_like(x)
    for coefficient in coefficients:
        total = (total.astype(np.float64) * x + np.float32(coefficient)).astype(np.float32)
    return total
