"""A simulation: a run's recorded tasks, replayed on other numbers of workers. Record it on one-threaded workers.

It follows the run's own graph. A task starts once the driver has submitted it, its inputs have ended and a worker is
free, and the scheduler hands out one at a time. The driver submits a stage once it has the answers that it waited for.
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


class Cluster:
    def __init__(self, workers, now):
        self.workers, self.now, self.scheduler_free = workers, now, now
        self.seconds, self.waiting, self.running, self.ended = [], {}, [], set()

    def submit(self, seconds, inputs):
        self.waiting[len(self.seconds)] = set(inputs)
        self.seconds.append(seconds)

    def run(self, tasks=(), seconds=0.0):
        """Until these tasks have ended, and so long has passed."""
        until = self.now + seconds
        while True:
            for task in [task for task, inputs in self.waiting.items() if inputs <= self.ended]:
                if len(self.running) < self.workers:
                    del self.waiting[task]
                    self.scheduler_free = max(self.scheduler_free, self.now) + SCHEDULER_SECONDS
                    heapq.heappush(self.running, (self.scheduler_free + self.seconds[task], task))
            if self.ended.issuperset(tasks) and not (self.running and self.running[0][0] < until):
                self.now = max(self.now, until)
                return
            self.now, task = heapq.heappop(self.running)
            self.ended.add(task)


def timeline(stages, workers, site=THIS_MACHINE, seed=0, start=START_SECONDS):
    """When each stage is submitted, and last when the run ends. A record of release 0.4 has no graph: each of its
    stages waited for all before it."""
    cluster, rng, answers, times = Cluster(workers, start), random.Random(seed), [], []
    for stage in [*stages, {"driver_seconds": 0, "seconds": [], "requests": [], "bytes": [], "answer_bytes": 0}]:
        awaited, count = stage.get("awaited", range(len(answers))), len(stage["seconds"])
        cluster.run(tasks=awaited)
        cluster.run(seconds=stage["driver_seconds"] + sum(answers[task] for task in awaited) / site.link)
        for task in awaited:
            answers[task] = 0
        times.append(cluster.now)
        bandwidth = min(site.link, site.store / max(1, min(workers, count)))
        costs = stage["seconds"], stage["requests"], stage["bytes"], stage.get("inputs", [()] * count)
        for seconds, requests, moved, inputs in zip(*costs, strict=True):
            needed = seconds + requests * site.latency + moved / bandwidth
            cluster.submit(needed * (1 + (rng.random() < site.stragglers)), inputs)
            answers.append(stage["answer_bytes"] / count)
    return times


def replay(stages, workers, site=THIS_MACHINE, seed=0, start=START_SECONDS):
    return timeline(stages, workers, site, seed, start)[-1]


def speed_ups(stages):
    one, *more = (sum(replay(stages, workers, CLOUD, seed) for seed in range(20)) / 20 for workers in (1, 8, 64))
    least = sum(replay(stages, math.inf, CLOUD, seed, start=0) for seed in range(20)) / 20
    return (
        f"{one:.0f} s on 1 worker, {one / more[0]:.1f}x on 8, {one / more[1]:.1f}x on 64; "
        f"{least:.1f} s on unlimited workers that are already up"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path, help="a run's result.json, or a job's receipt")
    print(speed_ups(json.loads(parser.parse_args().record.read_text())["stages"]))
