"""Programs: `optimize_for_inference` and `optimize_for_training`. The rest is internal.

The model's control flow and hooks behave as they always do. But operations only record themselves
(`tape`, `pending`), and Python that does no more than call them is skipped (`wiring`, `replay`).
When a value is needed, the record is cut into programs (`pieces`), which are fused and
differentiated (`passes`) and run (`runner`): by the native executor (`compiled`), or step by step
in Python (`operations`).
"""

from sparseconv.program.optimize import optimize_for_inference, optimize_for_training

__all__ = ["optimize_for_inference", "optimize_for_training"]
