"""What cuSPARSE does beyond `Vendor`: SpGEMM."""

from __future__ import annotations

import torch
from torch import Tensor

from sparseconv.backends.contract import Pattern, batch_of, check_entries
from sparseconv.backends.vendor import Vendor, part_of, spaced


class Cusparse(Vendor):
    def spgemm(
        self, a: Pattern, a_values: Tensor, b: Pattern, b_values: Tensor, cols: int
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        batch, dtype = batch_of(a_values.shape[:-1], b_values.shape[:-1]), a_values.dtype
        if not batch.numel():
            return None
        operands = spaced(a_values, 1, dtype), spaced(b_values, 1, dtype)
        results = []
        for index in range(batch.numel()):
            left, right = (part_of(operand, index) for operand in operands)
            offsets, out_cols, values = self._spgemm(a, left, b, right, cols)
            results.append(values)
        # The entries do not depend on the values, so the last product's are everyone's.
        rows = torch.repeat_interleave(offsets.diff(), output_size=len(out_cols))
        return rows, out_cols, torch.stack(results) if batch else values

    def _spgemm(
        self, a: Pattern, a_values: Tensor, b: Pattern, b_values: Tensor, cols: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The row offsets, columns and values. What cuSPARSE finds too large is done in halves."""
        rows = len(a.row_offsets) - 1
        try:
            return self._at_once(a, a_values, b, b_values, cols)
        except self.core.InsufficientResourcesError:
            if rows < 2:
                raise
        halves = _rows(a, a_values, 0, rows // 2), _rows(a, a_values, rows // 2, rows)
        products = (self._spgemm(*half, b, b_values, cols) for half in halves)
        (upper, lower), out_cols, values = zip(*products, strict=True)
        check_entries(sum(map(len, out_cols)))
        return torch.cat([upper, lower[1:] + upper[-1]]), torch.cat(out_cols), torch.cat(values)

    def _at_once(
        self, a: Pattern, a_values: Tensor, b: Pattern, b_values: Tensor, cols: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        offsets, stream, buffers = torch.zeros_like(a.row_offsets), self.stream(), []
        if not b.row_offsets.diff()[a.cols].any():  # cuSPARSE is not asked for no terms
            return offsets, offsets.new_empty(0), a_values.new_empty(0)
        product = self.core.Spgemm(a, a_values, b, b_values, cols, offsets)
        for stage in (product.estimate, product.compute):
            buffers.append(self.buffer(offsets, stage(None, stream)))
            stage(buffers[-1], stream)
        entries = product.entries()
        out_cols, values = offsets.new_empty(entries), a_values.new_empty(entries)
        product.copy(out_cols, values, stream)
        return offsets, out_cols, values


def _rows(pattern: Pattern, values: Tensor, first: int, end: int) -> tuple[Pattern, Tensor]:
    """A copy of some rows, as a matrix of their own."""
    offsets = pattern.row_offsets[first : end + 1]
    entries = slice(int(offsets[0]), int(offsets[-1]))
    rows, cols = pattern.rows[entries] - first, pattern.cols[entries].clone()
    return Pattern(rows, cols, offsets - entries.start), values[:, entries].clone()
