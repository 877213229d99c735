"""Times one layer of routed experts on a GPU, beside its floor and beside libraries.

    python bench/experts.py [--tune] [--shapes NAME ...] [--tokens COUNT ...]

Ours is the whole layer: norm, router, both products, and the sum into the residual. A library's
time is only its two products, on rows that are already sorted by expert. Calls are replayed in a
CUDA graph, each on other tokens and two layers in turn, so that no weights stay in the L2 cache.

--tune also tries other tiles for each product, with the other's as `experts/tiles.py` has it.
A tile prints as pairs,lines,inputs,warps,stages.
"""

import argparse
import multiprocessing
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import BYTES_PER_S, FLOPS, microseconds

from radixlm_kernels.experts.fused import FusedExperts
from radixlm_kernels.experts.tiles import FEW_TOKENS, Tile, choose_tiles

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from random_experts import GEMMA_4_26B, GPT_OSS_20B, QWEN3_30B, RandomLayer, relative_error

PUBLISHED = {"qwen3-30b-a3b": QWEN3_30B, "gpt-oss-20b": GPT_OSS_20B, "gemma-4-26b-a4b": GEMMA_4_26B}
SHAPES = PUBLISHED | {
    "qwen3-30b-a3b-fp8": QWEN3_30B._replace(kind="fp8", group=128),
    "qwen3-30b-a3b-int4": QWEN3_30B._replace(kind="int4", group=128),
}
BYTES_PER_WEIGHT = {"float": 2, "fp8": 1, "int4": 0.5 + 2.5 / 128, "mxfp4": 0.5 + 1 / 32}

DEVICE = "cuda"
DTYPE = torch.bfloat16
CALLS = 8  # in a graph
LARGEST_ERROR = 0.02
COMPILERS = 15  # processes
PATIENCE = {"compile": 45, "time": 30, "library": 12}  # seconds

# For up to so many pairs an expert, tiles to try. The row of 0 is for FEW_TOKENS.
FLOAT_CANDIDATES = {
    0: "16,64,64,4,4 16,64,64,4,8 16,64,128,4,4 16,64,128,4,5 16,64,256,4,3",
    4: "16,64,64,4,4 16,64,128,4,3 16,64,128,4,4 16,64,256,4,3 16,128,64,4,4",
    20: "32,64,64,4,4 32,64,128,4,3 32,64,128,4,4 32,128,64,4,3 32,128,128,8,3",
    60: "64,64,64,4,4 64,128,64,4,3 64,128,64,4,4 64,256,64,8,4",
    float("inf"): "64,256,64,8,4 128,128,64,4,3 128,128,64,8,3 128,256,64,8,4 256,128,64,8,4",
}
QUANTIZED_CANDIDATES = {
    0: "16,64,128,4,4 16,64,128,4,6 16,64,256,4,4 16,64,512,4,3",
    8: "16,64,128,4,4 16,64,256,4,4 16,128,64,4,6 16,128,128,4,4 16,128,128,8,4",
    24: "32,64,128,4,4 32,128,64,4,5 32,128,128,4,4 32,128,128,8,4 32,256,64,8,5",
    100: "32,128,64,4,5 64,64,128,4,3 64,128,64,4,4 64,128,128,4,4 64,128,128,8,4",
    float("inf"): "64,128,64,4,4 128,128,64,4,4 128,128,128,8,4 128,256,64,8,4 256,128,64,8,4",
}

forks = multiprocessing.get_context("fork")  # This process never touches the GPU itself.


def tiles_to_try(shape, tokens, tune):
    load = tokens * shape.top / shape.count
    tiles = list(choose_tiles(shape.kind, tokens, load))
    if tune:
        rows = FLOAT_CANDIDATES if shape.kind == "float" else QUANTIZED_CANDIDATES
        load = 0 if tokens <= FEW_TOKENS else load
        row = next(row for most, row in rows.items() if load <= most)
        tiles += [Tile(*map(int, text.split(","))) for text in row.split()]
    return list(dict.fromkeys(tiles))


def show(tile):
    return ",".join(map(str, tile))


def explain(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[-160:]}"


def in_processes(jobs, seconds):
    """Run the jobs side by side, so that one that crashes or hangs costs only itself."""
    processes = [forks.Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        if process.is_alive():
            print(f"  a process was stopped after {seconds} s")
            process.kill()
            process.join()


def compile_tiles(shape, trials, failures):
    """Launch each tile once, which leaves its kernels in Triton's cache on disk."""
    parts = RandomLayer(shape, DTYPE, DEVICE, alike=True)
    layer = parts.build(FusedExperts)
    for tokens, tile in trials:
        layer.tiles = lambda _, tile=tile: (tile, tile)
        try:
            layer.add_to(parts.tokens(tokens), parts.norm)
            torch.cuda.synchronize()
        except Exception as error:
            print(f"  {show(tile)} failed at {tokens} tokens. {explain(error)}")
            failures.put((shape, tile))
            torch.cuda.synchronize()  # If the fault has spoilt this process, it ends here.


def compile_all(shapes, token_counts, tune):
    """Return the shapes and tiles that failed."""
    failures = forks.SimpleQueue()
    jobs = []
    for shape in shapes:
        trials = {
            (tokens <= FEW_TOKENS, tile): (tokens, tile)
            for tokens in token_counts
            for tile in tiles_to_try(shape, tokens, tune)
        }
        share = max(COMPILERS // len(shapes), 1)
        for first in range(share):
            own_trials = list(trials.values())[first::share]
            jobs.append(partial(compile_tiles, shape, own_trials, failures))
        if library_for(shape) is humming:
            jobs.append(partial(time_library, shape, token_counts=[1], quiet=True))
    in_processes(jobs, PATIENCE["compile"])
    failed = set()
    while not failures.empty():
        failed.add(failures.get())
    return failed


class Trial:
    """Two layers of one shape, and tokens with what the reference makes of them."""

    def __init__(self, shape, most_tokens):
        self.shape = shape
        parts = RandomLayer(shape, DTYPE, DEVICE)
        self.norm = parts.norm
        self.layers = [parts.build(FusedExperts) for _ in range(2)]
        self.x = parts.tokens(most_tokens)
        self.wanted = parts.reference().normed(self.x.float(), self.norm)

    def time(self, tokens, tiles):
        for layer in self.layers:
            layer.tiles = lambda _: tiles
        actual = self.layers[0].normed(self.x[:tokens], self.norm)
        error = relative_error(actual, self.wanted[:tokens])
        if not error < LARGEST_ERROR:
            raise ValueError(f"WRONG, by {error:.3f}")
        torch.manual_seed(tokens)
        residuals = 30 * torch.randn(CALLS, tokens, self.shape.hidden, dtype=DTYPE, device=DEVICE)
        turns = zip(self.layers * CALLS, residuals, strict=False)
        return microseconds([partial(layer.add_to, x, self.norm) for layer, x in turns])

    def report(self, tokens, tiles):
        shape = self.shape
        before = self.layers[1].usage()
        ours = self.time(tokens, tiles)
        after = self.layers[1].usage()
        touched = (after.touched - before.touched) / (after.steps - before.steps)
        weights = 3 * shape.hidden * shape.units
        reading = touched * weights * BYTES_PER_WEIGHT[shape.kind] / BYTES_PER_S
        floor = 1e6 * max(reading, 2 * tokens * shape.top * weights / FLOPS)
        print(f"{tokens:6} {touched:7.1f} {floor:8.1f} {ours:8.1f} {ours / floor:6.2f}", end="  ")
        print(*map(show, tiles))

    def tune(self, tokens, tiles, candidates):
        first, second = tiles
        for name, choices in [
            ("first", {tile: (tile, second) for tile in candidates}),
            ("second", {tile: (first, tile) for tile in candidates}),
        ]:
            times = {}
            for tile, choice in choices.items():
                try:
                    times[tile] = self.time(tokens, choice)
                except Exception as error:
                    print(f"  {name} {show(tile)} failed. {explain(error)}")
            best = sorted(times, key=times.get)[:4]
            print(f"{name:>12}", *(f"{show(tile)}={times[tile]:.1f}" for tile in best))


def time_ours(shape, token_counts, tune, failed):
    trial = Trial(shape, max(token_counts))
    for tokens in token_counts:
        tiles = choose_tiles(shape.kind, tokens, tokens * shape.top / shape.count)
        try:
            trial.report(tokens, tiles)
        except Exception as error:
            print(f"{tokens:6} failed. {explain(error)}")
        if tune:
            candidates = tiles_to_try(shape, tokens, tune)
            trial.tune(tokens, tiles, [tile for tile in candidates if (shape, tile) not in failed])


def grouped_mm(count, outputs, inputs):
    weights = torch.randn(count, outputs, inputs, dtype=DTYPE, device=DEVICE)
    return lambda x, bounds: torch._grouped_mm(x, weights.mT, offs=bounds[1:])


def humming(count, outputs, inputs):
    from humming.layer import HummingLayer

    layer = HummingLayer(
        shape_n=outputs,
        shape_k=inputs,
        weight_config={"quant_method": "mxfp4"},
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=count,
        torch_dtype=DTYPE,
    ).to(DEVICE)
    layer.weight.data.random_(256)
    layer.weight_scale.data.random_(118, 121)
    layer.transform()
    grouped = {"gemm_type": "grouped_contiguous"}
    return lambda x, bounds: layer(x, expert_layout=bounds, compute_config=grouped)


def library_for(shape):
    if shape.kind == "mxfp4" and find_spec("humming"):
        return humming
    return grouped_mm if shape.kind == "float" else None


def time_library(shape, token_counts, quiet=False):
    library = library_for(shape)
    sizes = [(2 * shape.units, shape.hidden), (shape.hidden, shape.units)]
    try:
        layers = [[library(shape.count, *size) for size in sizes] for _ in range(2)]
        for tokens in token_counts:
            pairs = tokens * shape.top
            rows = [torch.randn(pairs, inputs, dtype=DTYPE, device=DEVICE) for _, inputs in sizes]
            calls = []
            for turn in range(CALLS):
                chosen = torch.rand(tokens, shape.count, device=DEVICE).topk(shape.top).indices
                counts = chosen.flatten().bincount(minlength=shape.count)
                bounds = F.pad(counts.cumsum(0), (1, 0)).int()
                products = zip(layers[turn % 2], rows, strict=True)
                calls += [partial(multiply, x, bounds) for multiply, x in products]
            both = 2 * microseconds(calls)
            if not quiet:
                print(f"{tokens:6} {library.__name__}, products alone {both:8.1f}")
    except Exception as error:
        print(f"  {library.__name__} failed. {explain(error)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(PUBLISHED))
    parser.add_argument(
        "--tokens", nargs="+", type=int, default=[1, 8, 32, 128, 256, 512, 2048, 8448]
    )
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)

    start = time.monotonic()
    shapes = {name: SHAPES[name] for name in options.shapes}
    failed = compile_all(shapes.values(), options.tokens, options.tune)
    print(f"Compiled in {time.monotonic() - start:.0f} s. Times are in microseconds.")
    for name, shape in shapes.items():
        print(f"\n{name}\ntokens experts    floor     ours  ratio  tiles")
        ours = partial(time_ours, shape, options.tokens, options.tune, failed)
        in_processes([ours], PATIENCE["time"])
        if library_for(shape):
            in_processes([partial(time_library, shape, options.tokens)], PATIENCE["library"])


if __name__ == "__main__":
    main()
