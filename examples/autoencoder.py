"""Train a sparse autoencoder on surfaces. Its decoder makes its own sites, and prunes them.

The code of a shape is 8 numbers for each block of 4x4x4 voxels that it touches.

python examples/autoencoder.py
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

import sparseconv as sc
from sparseconv import nn

SIDE = 32
VOXELS = torch.cartesian_prod(*[torch.arange(SIDE) - (SIDE - 1) / 2] * 3)
SOLIDS = [  # the signed distance to a ball, a box, a cylinder and a ring
    lambda p, size: p.norm(dim=1) - size[0],
    lambda p, size: (p.abs() - 0.8 * size).amax(1),
    lambda p, size: torch.maximum(p[:, :2].norm(dim=1) - size[0], p[:, 2].abs() - size[1]),
    lambda p, size: torch.hypot(p[:, :2].norm(dim=1) - size[0], p[:, 2]) - 0.45 * size[1],
]


def shapes(count: int, device: str) -> sc.SparseTensor:
    """Each is the surface of two solids together, of random kind, size, place and direction."""

    def solid() -> torch.Tensor:
        turned = (VOXELS - 8 * (torch.rand(3) - 0.5)) @ torch.linalg.qr(torch.randn(3, 3)).Q
        return SOLIDS[torch.randint(len(SOLIDS), ())](turned, 4 + 4 * torch.rand(3))

    distances = torch.stack([torch.minimum(solid(), solid()) for _ in range(count)])
    return sc.from_dense((distances.abs() < 0.7).float().view(-1, 1, SIDE, SIDE, SIDE).to(device))


class Autoencoder(torch.nn.Module):
    def __init__(self, code: int = 8, width: int = 64) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.SpaceToChannel(2),
            nn.ConvNormAct(8, width // 2, 3),
            nn.SpaceToChannel(2),
            nn.ConvNormAct(4 * width, 2 * width, 1),
            nn.Linear(2 * width, code),
        )
        self.levels = torch.nn.ModuleList(
            nn.Sequential(
                nn.ConvNormAct(before, hidden, 3),
                nn.ConvNormAct(hidden, 2 * hidden, 1),
                nn.Linear(2 * hidden, 8 * after),
                nn.ChannelToSpace(2),
            )
            for before, hidden, after in [(code, 2 * width, width // 2), (width // 2, width, 1)]
        )

    def forward(
        self, code: sc.SparseTensor, truth: sc.Grid | None = None
    ) -> tuple[sc.SparseTensor, torch.Tensor]:
        """Decode. Given the ``truth``, it keeps the true sites, and its own choice gets a loss."""
        x, loss = code, code.features.new_zeros(())
        for level in self.levels:
            x = level(x)
            logits = x.features[:, 0]
            keep = logits > 0
            if truth is not None:
                keep = x.grid.holds(truth)
                loss = loss + F.binary_cross_entropy_with_logits(logits, keep.float())
            x = x[keep]
        return x, loss


def main(steps: int = 2500, device: str = "cpu") -> float:
    """Returns the intersection over the union, for shapes that were not trained on."""
    torch.manual_seed(0)
    model = Autoencoder().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        x = shapes(4, device)
        _, loss = model(model.encoder(x), x.grid)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    x, model = shapes(64, device), model.eval()
    with torch.no_grad():
        rebuilt, _ = model(model.encoder(x))
    shared = int(rebuilt.grid.holds(x.grid).sum())
    return shared / (len(x) + len(rebuilt) - shared)


if __name__ == "__main__":
    print(f"IoU of unseen shapes {main(device='cuda' if torch.cuda.is_available() else 'cpu'):.3f}")
