"""A Ray cluster of two nodes on localhost, as a process that answers one line for each command."""

import json
import os
import sys
from pathlib import Path

from tempra.serve import Scorer
from tempra.serve.clusters import OTHER_ACCELERATORS, ReplicaShare, private_ray


def replicas():
    import ray

    actors = ray._private.state.actors().values()
    return {x["Name"]: x for x in actors if x["State"] == "ALIVE" and "SERVE_REPLICA" in x["Name"]}


def nodes_of_replicas():
    return {name: actor["Address"]["NodeID"] for name, actor in replicas().items()}


def kill(name):
    os.kill(replicas()[name]["Pid"], 9)


def score(path, rows):
    import numpy as np
    import ray

    ray.data.DataContext.get_current().enable_progress_bars = False
    rows = [row | {"ids": np.array(row["ids"])} for row in rows]
    scored = ray.data.from_items(rows, override_num_blocks=1).map_batches(
        Scorer,
        fn_constructor_args=[ray.put(Path(path).read_bytes())],
        fn_constructor_kwargs={"keep": ["key"], "threads": 1},
        batch_size=20,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    return [{name: np.asarray(x).tolist() for name, x in row.items()} for row in scored.take_all()]


def main():
    answers, sys.stdout = sys.stdout, sys.stderr
    with private_ray(ReplicaShare(cores=1, gpus=0), replicas=1) as address:
        from ray._private.accelerators import get_all_accelerator_resource_names
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        assert get_all_accelerator_resource_names() == {"GPU", *OTHER_ACCELERATORS}
        # As ray.cluster_utils adds a node. Its own head would report that it keeps no statistics.
        second = RayParams(
            gcs_address=address,
            num_cpus=1,
            num_gpus=0,
            resources=dict.fromkeys(OTHER_ACCELERATORS, 0),
            object_store_memory=2**27,
            include_log_monitor=False,
            dashboard_agent_listen_port=0,
        )
        node = Node(second, head=False)
        try:
            print(json.dumps([address, dict(os.environ)]), file=answers, flush=True)
            for line in sys.stdin:
                command, *arguments = json.loads(line)
                print(json.dumps(globals()[command](*arguments)), file=answers, flush=True)
        finally:
            node.kill_all_processes(check_alive=False, allow_graceful=True)


if __name__ == "__main__":
    main()
