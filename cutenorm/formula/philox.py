"""Dropout's random bits: Philox-4x32 (Salmon and others, 2011), written once for the kernels and for the CPU.

Each row has a key of its own, and each eight columns a counter, whose 128 bits give them 16 each. So a mask depends on
no stride, and the backward pass can make it again.
"""

from collections.abc import Callable
from typing import Any

COLUMNS, LEVELS = 8, 2**16
ROUNDS = 7  # Its authors found that it passes BigCrush with no fewer.
MULTIPLIERS, KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
WORD = 0xFFFFFFFF


def philox(counter: Any, key: tuple[Any, Any], narrow: Callable[[Any], Any], widen: Callable[[Any], Any]) -> list[Any]:
    """Returns four random words. `narrow` keeps the low 32 bits of a number, and `widen` makes room for 64."""
    words = [counter, *[narrow(0)] * 3]
    for step in range(ROUNDS):
        first, second = (widen(word) * widen(each) for word, each in zip(words[::2], MULTIPLIERS, strict=True))
        keys = [narrow(part + narrow(step * each & WORD)) for part, each in zip(key, KEY_STEPS, strict=True)]
        words = [
            narrow(second >> 32) ^ words[1] ^ keys[0],
            narrow(second),
            narrow(first >> 32) ^ words[3] ^ keys[1],
            narrow(first),
        ]
    return words


def threshold_and_scale(p: float) -> tuple[float, float]:
    """Returns the least 16 bits that keep an element, and what kept ones are multiplied by."""
    return (p * LEVELS + 0.5) // 1, 1 / (1 - p) if p < 1 else 0.0


def dropout_in_torch(a: Any, first_key: Any, second_key: Any, threshold: Any) -> Any:
    """Applies the kernels' dropout mask with torch's ops. The keys are fp32 numbers, of which only the bits count."""
    columns = a.new_ones(a.shape[-1]).long().cumsum(0) - 1
    first, second = (key.float().view(columns.int().dtype).long() & WORD for key in (first_key, second_key))
    words = philox(columns // COLUMNS, (first, second), lambda word: word & WORD, lambda word: word)
    own_word = sum(word * (columns // 2 % 4 == index) for index, word in enumerate(words))
    return a.where((own_word >> 16 * (columns % 2)) % LEVELS >= threshold, 0.0)
