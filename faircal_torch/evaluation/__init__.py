"""Is this face model biased, and what fixes it? Cross-validation, figures and the report."""

from .estimates import Estimate
from .evaluation import Evaluation
from .run import evaluate

__all__ = ["Estimate", "Evaluation", "evaluate"]
