"""A simulation: a run's recorded tasks, replayed on other numbers of workers.

Each task depends on every task of the stage before it. The scheduler hands out one task at a time, in order, to the
first free worker. The driver's own time between stages is serial.
"""

import argparse
import heapq
import json
from pathlib import Path

SCHEDULER_SECONDS = 0.004  # for each task
LATENCY_SECONDS = 0.02  # of each request to an object store


def replay(stages, workers, latency=0.0):
    clock = 0.0
    for stage in stages:
        clock += stage["driver_seconds"]
        free = [clock] * workers
        for seconds, requests in zip(stage["seconds"], stage["requests"], strict=True):
            clock += SCHEDULER_SECONDS
            heapq.heappush(free, max(heapq.heappop(free), clock) + seconds + requests * latency)
        clock = max(free)
    return clock


def speed_ups(stages):
    found = []
    for name, latency in (("local disk", 0.0), ("object store", LATENCY_SECONDS)):
        one = replay(stages, 1, latency)
        gains = ", ".join(f"{workers} workers {one / replay(stages, workers, latency):.1f}x" for workers in (8, 64))
        found.append(f"{name}: 1 worker {one:.0f} s, {gains}")
    return "; ".join(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path, help="a run's result.json, or a job's receipt")
    print(speed_ups(json.loads(parser.parse_args().record.read_text())["stages"]))
