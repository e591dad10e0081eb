"""Times things in turns, so that a noisy machine slows them all alike and their ratios still mean something."""

import statistics
import time


def compare(title, baseline, others, rounds, warm_up=20):
    """Print the median and p99 of the baseline, a name and a function, and of each of the others beside it."""
    work = dict([baseline]) | others
    samples = {name: [] for name in work}
    for _ in range(warm_up + rounds):
        for name, once in work.items():
            started = time.perf_counter()
            once()
            samples[name].append(1000 * (time.perf_counter() - started))
    floor = statistics.median(samples[baseline[0]][warm_up:])
    print(f"\n{title}, {rounds} times each\n{'':34}{'median':>10}{'p99':>11}{'ratio':>8}")
    for name, times in samples.items():
        median, p99 = statistics.median(times[warm_up:]), statistics.quantiles(times[warm_up:], n=100)[98]
        print(f"  {name:32}{median:7.2f} ms{p99:8.2f} ms{median / floor:8.1f}")
