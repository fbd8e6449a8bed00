"""Finds the one operation of a request, by whose identity its plans are found."""

from functools import lru_cache

from ..formula.text import from_text
from .evaluation import Evaluation, Request
from .windowed import WindowedEvaluation


@lru_cache(maxsize=4096)
def evaluation(
    dependent_launch: int, formula: str, numbers: tuple[float, ...], checks_overlap: bool = True
) -> Evaluation:
    kind = WindowedEvaluation if from_text(formula).windows else Evaluation
    return kind(Request(dependent_launch, formula, tuple(map(float, numbers))), checks_overlap)
