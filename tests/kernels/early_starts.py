"""Holds kernels in Triton's interpreter to the rules of starting early, which launch.py gives.

On a GPU, a break of them shows only now and then, when launches queue up.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder


class Write(NamedTuple):
    writer: str
    start: int
    end: int


@dataclass
class Launch:
    name: str
    is_early: bool
    storages: set[tuple[int, int]]  # of its arguments, from start to end
    writes: set[Write] = field(default_factory=set)
    some_block_waits: bool = False
    holds_next: bool = False  # until the kernel ahead has ended
    # Of the block that runs:
    has_waited: bool = False
    has_released: bool = False


class Stream(TorchDispatchMode):
    """Follows which writes may still be under way, if each kernel starts as early as it may."""

    def __init__(self):
        super().__init__()
        self.under_way = set()
        self.launch = None
        self.faults = set()
        self.early_kernels = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        """torch's kernels do not start early, but ours may start before their writes show."""
        result = operation(*args, **kwargs or {})
        if self.launch is None and not operation.is_view and "empty" not in str(operation):
            self.under_way = {Write(str(operation), *bounds) for bounds in storages(result)}
        return result

    def before_run(self, kernel, *args, **kwargs):
        self.launch = Launch(kernel.__name__, "EARLY" in kwargs, storages((args, kwargs)))

    def after_run(self):
        launch, self.launch = self.launch, None
        if launch.is_early:
            self.early_kernels.add(launch.name)
            if not launch.some_block_waits:
                self.faults.add(f"No block of {launch.name} waits")
        if launch.holds_next or not launch.is_early:
            self.under_way = set()
        self.under_way |= launch.writes

    def before_block(self, *_):
        self.launch.has_waited = not self.launch.is_early
        self.launch.has_released = False

    def before_call(self, function, *_, **__):
        launch = self.launch
        if function.__name__ == "release_next":
            launch.has_released = True
        if function.__name__ == "await_inputs":
            launch.has_waited = launch.some_block_waits = True
            launch.holds_next |= not launch.has_released

    def before_load(self, builder, pointers, mask, *_, **__):
        if self.launch.has_waited:
            return
        for writer, start, end in self.under_way:
            if reaches(pointers, mask, start, end):
                self.faults.add(f"{self.launch.name} reads what {writer} writes, before its wait")

    def before_store(self, builder, pointers, values, mask, *_, **__):
        launch = self.launch
        if not launch.has_waited:
            self.faults.add(f"{launch.name} writes before its wait")
        for start, end in launch.storages:
            if reaches(pointers, mask, start, end):
                launch.writes.add(Write(launch.name, start, end))

    def before_atomic(self, builder, kind, pointers, values, mask, *_):
        self.before_store(builder, pointers, values, mask)


def storages(nested):
    tensors = [each for each in tree_leaves(nested) if isinstance(each, torch.Tensor)]
    wholes = [tensor.untyped_storage() for tensor in tensors]
    return {(whole.data_ptr(), whole.data_ptr() + whole.nbytes()) for whole in wholes}


def reaches(pointers, mask, start, end):
    return (mask.data & (start <= pointers.data) & (pointers.data < end)).any()


def hooked(owner, name, before, after=lambda: None):
    original = getattr(owner, name)

    def method(*args, **kwargs):
        before(*args, **kwargs)
        result = original(*args, **kwargs)
        after()
        return result

    return mock.patch.object(owner, name, method)


@contextmanager
def following_launches():
    """Gives a `Stream`. Its ``faults`` are for the caller to check."""
    with (
        Stream() as stream,
        hooked(InterpretedFunction, "run", stream.before_run, stream.after_run),
        hooked(InterpretedFunction, "__call__", stream.before_call),
        hooked(InterpreterBuilder, "set_grid_idx", stream.before_block),
        hooked(InterpreterBuilder, "create_masked_load", stream.before_load),
        hooked(InterpreterBuilder, "create_masked_store", stream.before_store),
        hooked(InterpreterBuilder, "create_atomic_rmw", stream.before_atomic),
    ):
        yield stream
