"""Times a GPU's calls by replaying them in a CUDA graph, and holds an H100's limits."""

import math
import statistics

import torch

BYTES_PER_S = 3.105e12  # These two are as measured.
FLOPS = 790e12

TURNS = 3
TURN_MICROSECONDS = 200_000  # that are timed
SETTLING = 2  # times as long, before those


def microseconds(calls):
    """The mean time of a call, in the best of a few replays."""
    return _best_replay(_captured(calls)) / len(calls)


def in_turns(calls_by_name):
    """For each name, the mean time of a call under steady load, in the median of its turns.

    Near its power limit, a card's clock depends on what it has just done. After lighter work it
    first runs fast, and then up to 5% slow, for a third of a second in all. So short turns can rank
    two kernels the wrong way round.
    """
    graphs = {name: _captured(calls) for name, calls in calls_by_name.items()}
    replays = {name: math.ceil(TURN_MICROSECONDS / _best_replay(graphs[name])) for name in graphs}
    times = {name: [] for name in graphs}
    for _ in range(TURNS):
        for name, graph in graphs.items():
            times[name].append(_steady_replay(graph, replays[name]) / len(calls_by_name[name]))
    return {name: statistics.median(turns) for name, turns in times.items()}


def _captured(calls):
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


def _best_replay(graph):
    events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return min(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1000


def _steady_replay(graph, replays):
    """The mean time of a replay, once the clock has settled."""
    settled, ended = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for event, count in [(settled, SETTLING * replays), (ended, replays)]:
        for _ in range(count):
            graph.replay()
        event.record()
    torch.cuda.synchronize()
    return settled.elapsed_time(ended) * 1000 / replays
