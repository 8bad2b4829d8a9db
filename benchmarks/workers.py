"""One ablation on local Dask workers of one thread each: `python -m benchmarks.workers`.

The heads of GPT-2's last two layers are mean-ablated on 200 prompts: by two workers, by two of which one is killed, and
by one. Each worker has loaded the model before the clock starts.
"""

import os
import signal
import threading
import time
from functools import partial

import numpy as np
from distributed import Client, LocalCluster

import headwise as hw
from benchmarks.markdown import print_heading, table_line
from interp.jobs import open_pool
from interp.measure.workers import Workers

_PROMPTS = 200
_HEADS = [f"L{layer}H{head}" for layer in (10, 11) for head in range(12)]


def report() -> None:
    opener = partial(hw.load_pretrained, "gpt2")
    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    quiet = {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}, "silence_logs": 50, "memory_limit": 0}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **local, **quiet) as cluster,
        Client(cluster, set_as_default=False) as client,
        open_pool(None, cluster.scheduler_address, one_task=True) as pool,
    ):
        model = opener()
        data = hw.load_dataset("ioi", model, examples=_PROMPTS)
        spread = Workers(pool, model, opener).model

        def timed(analysed: object) -> tuple[float, np.ndarray]:
            began = time.perf_counter()
            scores = hw.ablate(analysed, data, components=_HEADS)
            seconds = time.perf_counter() - began
            return seconds, scores.to_frame().set_index("component").effect[_HEADS].to_numpy()

        expected = timed(model)[1]
        hw.ablate(spread, data[:8], components=_HEADS[-1])  # each worker loads the model
        runs = {"Two workers": timed(spread)}

        nanny = next(iter(cluster.workers.values()))
        nanny.close_gracefully()  # so that it starts no new worker, which would take a core to load the model
        killing = threading.Timer(runs["Two workers"][0] / 2, os.kill, (nanny.pid, signal.SIGKILL))
        killing.start()
        runs["Two workers, one killed halfway"] = timed(spread)
        killing.join()
        if (left := len(client.nthreads())) != 1:
            raise SystemExit(f"one worker should be left, and not {left}")
        runs["One worker"] = timed(spread)

    print_heading("Where", "Seconds", "Share of one worker's", "Gap from one process")
    for name, (seconds, effects) in runs.items():
        gap = np.abs(effects - expected).max()
        print(table_line(name, f"{seconds:.1f}", f"{seconds / runs['One worker'][0]:.0%}", f"{gap:.0e}"))
        if not gap <= 1e-4:
            raise SystemExit("the workers' effects are not those of one process")


if __name__ == "__main__":
    report()
