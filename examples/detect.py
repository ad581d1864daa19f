"""Train a detector's backbone and a small head to find the car among poles, from above.

python examples/detect.py
"""

from __future__ import annotations

import torch
from torch import nn
from torch.utils.data import DataLoader

import sparseconv as sc

BOUNDS = (-8, -8, -0.5), (8, 8, 3.5)  # metres
VOXEL_SIZE, PLAN_CELLS = 0.25, 16  # the backbone's stride of 4 leaves cells of a metre
CAR, POLE = torch.tensor([3.0, 1.6, 1.4]), torch.tensor([0.2, 0.2, 3.0])


def surface(size: torch.Tensor, centre: torch.Tensor, count: int) -> torch.Tensor:
    """Points on a box that stands on the ground."""
    points = torch.rand(count, 3) - 0.5
    points /= 2 * points.abs().amax(1, keepdim=True)
    return points * size + torch.cat([centre, size[2:] / 2])


def sample() -> tuple[sc.SparseTensor, int]:
    """A scene, and the cell of the plan in which its car stands."""
    row, column = torch.randint(2, PLAN_CELLS - 2, (2,)).tolist()
    centre = torch.tensor([row, column]) - 7.5 + 0.4 * (torch.rand(2) - 0.5)
    ground = (torch.rand(150, 3) - 0.5) * torch.tensor([20, 20, 0.1])  # some of it out of bounds
    poles = (surface(POLE, 14 * (torch.rand(2) - 0.5), 30) for _ in range(3))
    points = torch.cat([surface(CAR, centre, 300), *poles, ground])
    features = torch.stack([torch.ones(len(points)), points[:, 2]], 1)
    x, _ = sc.voxelize(points, features, VOXEL_SIZE, bounds=BOUNDS, max_voxels=4000, max_points=5)
    return x, row * PLAN_CELLS + column


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (sc.nn.ConvNormAct(width, width, 3) for _ in range(2))

    def forward(self, x: sc.SparseTensor) -> sc.SparseTensor:
        return self.second(self.first(x), residual=x)


class Detector(nn.Module):
    """Gives a logit for each cell of the plan."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(  # the grid is 64 x 64 x 16
            sc.nn.ConvNormAct(2, 8, 3),
            sc.nn.ConvNormAct(8, 16, 3, 2, padding=1, expand=True),  # 32 x 32 x 8
            sc.nn.ConvNormAct(16, 16, 3, 2, padding=(1, 1, 0), expand=True),  # 16 x 16 x 3
            Block(16),
            sc.nn.ConvNormAct(16, 16, (1, 1, 3), (1, 1, 2), padding=0, expand=True),  # 16 x 16 x 1
        )
        self.head = nn.Conv2d(16, 1, 3, padding=1)

    def forward(self, x: sc.SparseTensor) -> torch.Tensor:
        plan = self.backbone(x).dense().squeeze(-1)
        return self.head(plan).flatten(1)


def main(steps: int = 80, device: str = "cpu") -> float:
    """Returns the share of new scenes in which the best cell is the car's."""
    torch.manual_seed(0)
    model = Detector().to(device)
    optimizer, fast = torch.optim.AdamW(model.parameters(), 1e-2), sc.optimize_for_training(model)
    for x, cells in DataLoader([sample() for _ in range(4 * steps)], 4, collate_fn=sc.collate):
        loss = nn.functional.cross_entropy(fast(x.to(device)), cells.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    x, cells = sc.collate([sample() for _ in range(40)])
    logits = sc.optimize_for_inference(model)(x.to(device))
    return (logits.argmax(1).cpu() == cells).float().mean().item()


if __name__ == "__main__":
    print(f"found {main(device='cuda' if torch.cuda.is_available() else 'cpu'):.0%} of the cars")
