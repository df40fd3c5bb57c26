"""The predictor on a cluster of two nodes. tests/integrations/test_ray.py runs this in its sandbox."""

import os
import signal

import numpy as np
import ray
from ray.cluster_utils import Cluster

import propfan
from support import assert_close, parse_model, random_array

ROWS, BATCH = 640, 16


def test_no_row_is_lost_or_repeated_when_a_worker_dies(tmp_path):
    weights, x = random_array(4, 3), random_array(ROWS, 4)
    model = parse_model("g (float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }", {"w": weights})
    engine = propfan.build(model, device="none", max_batch_size=BATCH)
    killed = tmp_path / "killed"

    class Mortal(propfan.ray.Predictor):
        def __call__(self, batch):
            result = super().__call__(batch)
            # In the second batch of a block, so that part of that block is done.
            if ROWS // 2 + BATCH in batch["id"] and not killed.exists():
                killed.write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            return result | {"node": [ray.get_runtime_context().get_node_id()] * len(batch["id"])}

    node = {"num_cpus": 2, "num_gpus": 0, "resources": {"seat": 1}, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        ray.init(address=cluster.address)
        rows = ray.data.from_items([{"id": row, "x": x[row]} for row in range(ROWS)], override_num_blocks=20)
        options = {"compute": ray.data.ActorPoolStrategy(size=2), "resources": {"seat": 1}, "num_cpus": 1}
        done = rows.map_batches(Mortal, fn_constructor_args=[engine], batch_size=BATCH, **options).take_all()
    finally:
        ray.shutdown()
        cluster.shutdown()

    assert killed.exists()
    done.sort(key=lambda row: row["id"])
    assert [row["id"] for row in done] == list(range(ROWS))
    assert_close(np.stack([row["y"] for row in done]), x @ weights)
    assert len({row["node"] for row in done}) == 2
