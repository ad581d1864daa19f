from contextlib import closing

from sparseconv.segmentation.training.events import EventFile

# What TensorBoard's own record writer and protobuf classes make of the entry below.
RECORDED = bytes.fromhex(
    "0f000000000000006d532b091a0d627261696e2e4576656e743a32fc9851291d00000000000000602fdf23"
    "09000000c00b5ad64110ac022a0f0a0d0a06696f752fc3a9150000803e1e2b5bfe"
)


def test_events_are_the_bytes_that_tensorboard_writes_and_can_be_followed(tmp_path):
    (tmp_path / "events").write_bytes(b"from before the checkpoint" * 9)
    with closing(EventFile(tmp_path / "events")) as events:
        events.add(1.5e9, 300, {"iou/é": 0.25})
        events.flush()
        assert (tmp_path / "events").read_bytes() == RECORDED
