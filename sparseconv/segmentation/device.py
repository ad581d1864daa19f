"""Choosing where the job runs."""

from __future__ import annotations

import torch

from sparseconv.io.errors import InputError


def resolve_device(device: str | torch.device | None) -> torch.device:
    """The GPU if there is one when ``device`` is None; otherwise ``device``, or an error."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise InputError(f"the device must be cpu, cuda or cuda:N, got {str(device)!r}")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"the device {chosen} is not available: torch {torch.__version__} "
            f"sees {torch.cuda.device_count()} GPUs"
        )
    return chosen
