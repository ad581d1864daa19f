"""Programs: `optimize_for_inference` and `optimize_for_training`. The rest is internal.

The model's Python runs on every call, so its control flow and hooks behave as they always do. But
operations only record themselves (`tape`, `proxy`). When a value is needed, the record is cut into
programs (`pieces`), which are fused and differentiated (`passes`) and run (`runner`): by the native
executor (`compiled`), or step by step in Python (`operations`).
"""

from sparseconv.program.optimize import optimize_for_inference, optimize_for_training

__all__ = ["optimize_for_inference", "optimize_for_training"]
