import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sparseconv.datasets import Classes
from sparseconv.segmentation.report.metrics import Scores, confusion
from sparseconv.segmentation.training.trainer import segmentation_loss

CLASSES = Classes({"a": [2], "b": [3, 4], "absent": [6]})


def test_scores_skip_unlisted_codes_and_absent_classes():
    truth = np.array([2, 2, 2, 2, 3, 4, 9, -1])
    predicted = np.array([2, 2, 3, 6, 3, 3, 2, 2])
    scores = Scores(confusion(truth, predicted, CLASSES), CLASSES)
    assert scores.iou == pytest.approx({"a": 50, "b": 200 / 3})
    assert scores.miou == pytest.approx((50 + 200 / 3) / 2)
    assert scores.accuracy == pytest.approx(400 / 6)


def test_nothing_to_score_is_an_error():
    with pytest.raises(ValueError, match="nothing to score"):
        Scores(confusion(np.array([9]), np.array([2]), CLASSES), CLASSES)


def test_the_loss_is_cross_entropy_plus_missed_iou_and_ignores_unlabelled_rows():
    logits = (40 * F.one_hot(torch.tensor([0, 0, 1, 1, 2]), 3)).double().requires_grad_()
    labels, weights = torch.tensor([0, 1, 1, 1, -100]), torch.tensor([1.0, 2, 3]).double()
    loss = segmentation_loss(logits, (labels[:, None] == torch.arange(3)).double(), weights)
    expected = F.cross_entropy(logits, labels, weights) + 1 - (1 / 2 + 2 / 3) / 2
    torch.testing.assert_close(loss, expected)
    loss.backward()
    assert not logits.grad[4].any()
