"""Random numbers for kernels, from a counter: Philox 4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).

A draw is a function of the run's key, its step, a purpose and an item, such as an atom's number in its
structure. It has no state, so it does not depend on the batch, the device's threads, or a restart.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from cellsmith.core.kernels.matrices import array, dot
from cellsmith.core.kernels.trace import Pointer, Trace, Value

WORD_BITS = 32
WORD = 2**WORD_BITS - 1  # words are kept in int64, in which the product of two has all its bits
ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
SERIES_TERMS = 9  # of a sine or cosine, which is then within 1e-12 up to pi / 2


class Purpose(IntEnum):
    FRICTION = 0
    BAROSTAT = 1
    SWAP = 2
    RESCALING = 3


def _high(product: Value) -> Value:
    return (product >> WORD_BITS) & WORD


def philox(counter: list[Value], key: list[Value]) -> list[Value]:
    """Four words, from four and two."""
    for _ in range(ROUNDS):
        first = counter[0] * MULTIPLIERS[0]
        second = counter[2] * MULTIPLIERS[1]
        counter = [
            _high(second) ^ counter[1] ^ key[0],
            second & WORD,
            _high(first) ^ counter[3] ^ key[1],
            first & WORD,
        ]
        key = [(word + step) & WORD for word, step in zip(key, KEY_STEPS, strict=True)]
    return counter


def _on_circle(uniform: Value) -> tuple[Value, Value]:
    """A uniform angle's cosine and sine, from the series of its half. libm would take a call a lane."""
    half = math.pi * (uniform - 0.5)
    orders = range(1, SERIES_TERMS)
    powers = [(-(half**2)) ** n for n in orders]
    cosine = 1 + dot(powers, [1 / math.factorial(2 * n) for n in orders])
    sine = half * (1 + dot(powers, [1 / math.factorial(2 * n + 1) for n in orders]))
    return 2 * cosine**2 - 1, 2 * cosine * sine


class Noise(NamedTuple):
    """The draws of the program's slot, for one step and purpose."""

    k: Trace
    keys: Pointer  # [slots, 2]
    step: Value
    purpose: Purpose

    def uniforms(self, item: Value | int) -> list[Value]:
        """Four, which are neither 0 nor 1."""
        k = self.k
        wide = isinstance(item, Value) and item.wide
        counter = [k.convert(word, torch.int64, wide) for word in (item, self.step, int(self.purpose), 0)]
        key = [self.keys[2 * k.program + word] for word in range(2)]
        return [(word.to(torch.float64) + 0.5) * 2.0**-WORD_BITS for word in philox(counter, key)]

    def normals(self, item: Value | int) -> np.ndarray:
        """Three, by the method of Box and Muller."""
        k = self.k
        uniforms = self.uniforms(item)
        radii = [k.sqrt(-2 * k.log(uniform)) for uniform in uniforms[:2]]
        first, second = map(_on_circle, uniforms[2:])
        return array([radii[0] * first[0], radii[0] * first[1], radii[1] * second[0]])
