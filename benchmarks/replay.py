"""A simulation: a run's recorded tasks, replayed on other numbers of workers. Record it on one-threaded workers.

Each task depends on every task of the stage before it. The scheduler hands out one task at a time, in order, to the
first free worker. Start-up, the driver's time between stages, and the answers that it receives are serial.
"""

import argparse
import heapq
import json
import math
import random
from pathlib import Path
from typing import NamedTuple

SCHEDULER_SECONDS = 0.004  # for each task
START_SECONDS = 4.0  # of Python and of the cluster, and of closing it


class Site(NamedTuple):
    latency: float = 0.0  # seconds, of each request to storage
    link: float = math.inf  # bytes a second, of each worker and of the driver
    store: float = math.inf  # bytes a second, which the workers share
    stragglers: float = 0.0  # the share of tasks that take twice as long


THIS_MACHINE, CLOUD = Site(), Site(latency=0.02, link=125e6, store=5e9, stragglers=0.02)


def replay(stages, workers, site=THIS_MACHINE, seed=0):
    clock, rng = START_SECONDS, random.Random(seed)
    for stage in stages:
        clock += stage["driver_seconds"]
        free, bandwidth = [clock] * workers, min(site.link, site.store / min(workers, len(stage["seconds"])))
        for seconds, requests, moved in zip(stage["seconds"], stage["requests"], stage["bytes"], strict=True):
            clock += SCHEDULER_SECONDS
            needed = (seconds + requests * site.latency + moved / bandwidth) * (1 + (rng.random() < site.stragglers))
            heapq.heappush(free, max(heapq.heappop(free), clock) + needed)
        clock = max(free) + stage["answer_bytes"] / site.link
    return clock


def speed_ups(stages):
    one, *more = (sum(replay(stages, workers, CLOUD, seed) for seed in range(20)) / 20 for workers in (1, 8, 64))
    return f"{one:.0f} s on 1 worker, {one / more[0]:.1f}x on 8, {one / more[1]:.1f}x on 64"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path, help="a run's result.json, or a job's receipt")
    print(speed_ups(json.loads(parser.parse_args().record.read_text())["stages"]))
