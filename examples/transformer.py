"""Train a small Point Transformer V3 to label generated streets.

python examples/transformer.py
"""

from __future__ import annotations

import torch
from torch.utils.data import DataLoader

import sparseconv as sc

VOXEL_SIZE = 0.4
CLASSES = sc.datasets.StreetScenes.classes


def streets(count: int, seed: int) -> list[dict]:
    """Voxels with their height and intensity, and each point's voxel and class."""
    samples = []
    for scene in sc.datasets.StreetScenes(count, seed=seed, length=20, density=8):
        points = torch.from_numpy(scene.xyz)
        intensity = torch.from_numpy(scene.attributes["intensity"].astype("float32")) / 1000
        height = (points[:, 2] - points[:, 2].min()).float() / 5
        x, inverse = sc.voxelize(points, torch.stack([height, intensity], 1), VOXEL_SIZE)
        samples.append({"x": x, "inverse": inverse, "labels": CLASSES.indices(scene.codes)})
    return samples


def main(steps: int = 100, device: str = "cpu") -> float:
    """Returns the accuracy on the points of streets that were not trained on."""
    torch.manual_seed(0)
    model = sc.models.PointTransformerV3(
        2,
        len(CLASSES),
        planes=(16, 32, 64),
        depths=(1, 1, 2),
        decoder_planes=(16, 32),
        decoder_depths=(1, 1),
        patch=128,
        shuffle=True,
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)

    def logits(batch: dict) -> torch.Tensor:
        return model(batch["x"].to(device)).features[batch["inverse"].to(device)]

    for batch in DataLoader(streets(2 * steps, seed=0), 2, collate_fn=sc.collate):
        loss = torch.nn.functional.cross_entropy(logits(batch), batch["labels"].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    batch = sc.collate(streets(8, seed=1))
    model.eval()
    with torch.no_grad():
        return (logits(batch).argmax(1).cpu() == batch["labels"]).float().mean().item()


if __name__ == "__main__":
    print(f"accuracy {main(device='cuda' if torch.cuda.is_available() else 'cpu'):.1%}")
