"""Seeded programs of allocations, views, operators, writes and launches, run on two devices.

The reference is the CPU, where a launch is worked out on the storage, or CUDA, where it is real.
"""

import contextlib
import math
import random

import torch
import torch_xla
import triton
import triton.language as tl

from torch_xla_triton import _tensors

RANK, BLOCK = 4, 128
NUMBERS = ["n", "shift", "s1", "s2", "s3", *(f"{t}{dim}" for t in "xy" for dim in range(RANK))]


@triton.jit(do_not_specialize=NUMBERS, do_not_specialize_on_alignment=["x", "y"])
def transfer(x, y, n, shift, s1, s2, s3, x0, x1, x2, x3, y0, y1, y2, y3, ADD: tl.constexpr):
    """Adds or stores `x + shift` to `y`. It reads everything first, so the two may overlap."""
    index = tl.arange(0, 128)
    i0, i1, i2, i3 = index // (s1 * s2 * s3), index // (s2 * s3) % s1, index // s3 % s2, index % s3
    value = tl.load(x + i0 * x0 + i1 * x1 + i2 * x2 + i3 * x3, index < n) + shift
    target = y + i0 * y0 + i1 * y1 + i2 * y2 + i3 * y3
    tl.debug_barrier()
    if ADD:
        tl.atomic_add(target, value, index < n)
    else:
        tl.store(target, value, index < n)


def padded(numbers, filler):
    return (*[filler] * (RANK - len(numbers)), *numbers)[-RANK:]


def memory(tensor):
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def places(tensor, shape, strides):
    size = (
        tensor.storage_offset() + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    ) + 1
    return torch.arange(size).as_strided(shape, strides, tensor.storage_offset()).flatten()


def launch(x, y, shape, x_strides, y_strides, shift, add):
    if x.is_cpu:
        values = memory(x)[places(x, shape, x_strides)] + shift
        memory(y).index_put_((places(y, shape, y_strides),), values, accumulate=add)
    else:
        numbers = math.prod(shape), shift, *shape[1:], *x_strides, *y_strides
        transfer[(1,)](x, y, *numbers, ADD=add, num_warps=1)


def repeats(tensor):
    return places(tensor, tensor.shape, tensor.stride()).unique().numel() < tensor.numel()


class Program:
    """Each entry of `pool` is a reference tensor and its twin on XLA, both of int32."""

    def __init__(self, seed, reference):
        self.rng, self.devices = random.Random(seed), (reference, "xla")
        self.generator = torch.Generator().manual_seed(seed)
        self.pool, self.log = [], []
        self.launches = self.refusals = 0

    def keep(self, name, function, *pairs):
        self.log.append(name)
        sides = zip(*pairs, strict=True) if pairs else [[device] for device in self.devices]
        expected, actual = (function(*side) for side in sides)
        for question in ("size", "stride", "storage_offset", "is_contiguous"):
            assert getattr(actual, question)() == getattr(expected, question)(), (
                question,
                self.log,
            )
        for other in self.pool:
            shares = other[0].untyped_storage().data_ptr() == expected.untyped_storage().data_ptr()
            assert shares == (other[1].untyped_storage() is actual.untyped_storage()), self.log
            if shares:
                distances = (
                    expected.data_ptr() - other[0].data_ptr(),
                    actual.data_ptr() - other[1].data_ptr(),
                )
                assert distances[0] == distances[1], self.log
        if 0 < expected.numel() <= BLOCK and expected.dim() <= RANK:
            self.pool.append((expected, actual))
        return expected, actual

    def values(self, shape):
        return torch.randint(1, 99, shape, generator=self.generator, dtype=torch.int32)

    def allocate(self):
        rng = self.rng
        shape = [
            rng.randint(1, limit) for limit in rng.choice([(24,), (6, 8), (3, 4, 6), (2, 3, 3, 4)])
        ]
        data, order = self.values(shape), rng.sample(range(len(shape)), len(shape))
        strides = torch.empty_permuted(shape, order).stride()
        gap = rng.choice([2, 3])

        def with_gaps(device):
            empty = torch.empty_strided(
                shape, [gap * s for s in strides], dtype=data.dtype, device=device
            )
            count = 1 + sum((n - 1) * s for n, s in zip(shape, empty.stride(), strict=True))
            empty.as_strided((count,), (1,)).fill_(5)
            return empty.copy_(data)

        ways = {
            "upload": lambda device: data.to(device, copy=True),
            "permuted upload": lambda device: data.permute(order).to(device, copy=True),
            "empty_strided": lambda device: torch.empty_strided(
                shape, strides, dtype=data.dtype, device=device
            ).copy_(data),
            "with gaps": with_gaps,
        }
        if len(shape) == 4:
            ways["channels_last"] = lambda device: data.to(
                device, memory_format=torch.channels_last, copy=True
            )
        self.keep(*rng.choice(list(ways.items())))

    def view(self):
        rng, pair = self.rng, self.rng.choice(self.pool)
        tensor = pair[0]
        shape, rank = tensor.shape, tensor.dim()
        ways = {
            "detach": lambda t: t.detach(),
            "contiguous": lambda t: t.contiguous(),
            "flatten": lambda t: t.flatten(),
            "reshape": lambda t: t.reshape(shape[::-1]),
            "squeeze": lambda t: t.squeeze(),
            "as float and back": lambda t: t.view(torch.float32).view(torch.int32),
            "expand": lambda t: t.expand(2, *(3 if n == 1 else n for n in shape)),
        }
        if rank:
            dim, other = rng.randrange(rank), rng.randrange(rank)
            start, order = rng.randrange(shape[dim]), rng.sample(range(rank), rank)
            part = slice(start, rng.randint(start + 1, shape[dim] + 1), rng.choice([1, 1, 2]))
            ways |= {
                "slice": lambda t: t[(slice(None),) * dim + (part,)],
                "narrow": lambda t: t.narrow(dim, start, shape[dim] - start),
                "select": lambda t: t.select(dim, start - shape[dim]),
                "unbind": lambda t: t.unbind(dim)[start],
                "chunk": lambda t: t.chunk(2, dim)[-1],
                "unsqueeze": lambda t: t.unsqueeze(dim),
                "transpose": lambda t: t.transpose(dim, other),
                "transpose_": lambda t: t.detach().clone().transpose_(dim, other),
                "permute": lambda t: t.permute(order),
                "unfold": lambda t: t.unfold(dim, start + 1, part.step),
            }
            if dim != other:
                ways["diagonal"] = lambda t: t.diagonal(0, dim, other)
            if tensor.stride(-1) == 1 and shape[-1] > 1:
                ways["bytes"] = lambda t: t.view(torch.uint8)[..., 4:].view(torch.int32)
        count = len(memory(tensor))
        sizes = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
        strides = [rng.randint(0, 7) for _ in sizes]
        room = count - 1 - sum((n - 1) * s for n, s in zip(sizes, strides, strict=True))
        if room >= 0:
            offset = (
                None
                if tensor.storage_offset() <= room and rng.random() < 0.5
                else rng.randint(0, room)
            )
            ways["as_strided"] = ways["as_strided again"] = lambda t: t.as_strided(
                sizes, strides, offset
            )
        self.keep(*rng.choice(list(ways.items())), pair)

    def compute(self):
        rng, pair = self.rng, self.rng.choice(self.pool)
        alike = rng.choice([other for other in self.pool if other[0].shape == pair[0].shape])
        ways = {
            "times": lambda t, u: t * 2,
            "plus": lambda t, u: t + u,
            "rsub": lambda t, u: 7 - t,
            "maximum": lambda t, u: torch.maximum(u, t),
            "where": lambda t, u: torch.where(t % 2 == 0, u, t),
            "broadcast": lambda t, u: t.amax(0, keepdim=True) - u,
            "cast": lambda t, u: t.long().int(),
            "clone": lambda t, u: t.clone(),
            "row-major clone": lambda t, u: t.clone(memory_format=torch.contiguous_format),
            "full_like": lambda t, u: torch.full_like(t, 3),
            "empty_like": lambda t, u: torch.empty_like(t).copy_(u),
            "stack": lambda t, u: torch.stack([t.flatten(), u.flatten()]),
        }
        self.keep(*rng.choice(list(ways.items())), pair, alike)

    def write(self):
        pair, amount = self.rng.choice(self.pool), self.rng.randint(2, 9)
        data = self.values(pair[0].shape)
        ways = {"fill_": lambda t: t.fill_(amount)}
        if not repeats(pair[0]):
            ways |= {"add_": lambda t: t.add_(amount), "copy_": lambda t: t.copy_(data)}
        name, function = self.rng.choice(list(ways.items()))
        self.log.append(name)
        for tensor in pair:
            function(tensor)

    def sync(self):
        self.log.append("sync")
        torch_xla.sync()

    def launch(self):
        rng = self.rng
        source, target = rng.choice(self.pool), rng.choice(self.pool)
        shape = tuple(map(min, padded(source[0].shape, 1), padded(target[0].shape, 1)))

        def strides_for(pair):
            """Its own, its base's or another argument's, as each side reports them."""
            bases = [
                other
                for other in self.pool
                if other[1].untyped_storage() is pair[1].untyped_storage()
            ]
            chosen = rng.choice([pair, bases[0], rng.choice([source, target])])
            fits = places(pair[0], shape, padded(chosen[0].stride(), 0)).max() < len(
                memory(pair[0])
            )
            return [padded(tensor.stride(), 0) for tensor in (chosen if fits else pair)]

        self.run(source, target, shape, strides_for(source), strides_for(target), add=True)

    def launch_into_empty(self):
        source = self.rng.choice(self.pool)
        target = self.keep("fresh empty_like", torch.empty_like, source)
        strides = [[padded(tensor.stride(), 0) for tensor in pair] for pair in (source, target)]
        self.run(source, target, padded(source[0].shape, 1), *strides, add=False)

    def run(self, source, target, shape, x_strides, y_strides, add):
        shift = self.rng.randint(2, 9)
        self.log.append(f"launch {shape} {x_strides[0]} {y_strides[0]}")
        self.launches += 1
        try:
            launch(source[1], target[1], shape, x_strides[1], y_strides[1], shift, add)
        except NotImplementedError:
            self.refusals += 1
            for tensor in target:
                tensor.fill_(1)
        else:
            launch(source[0], target[0], shape, x_strides[0], y_strides[0], shift, add)


@contextlib.contextmanager
def positions_for(seed):
    """In a third of the programs, every slice's position is data. Other threads are not held up."""
    _tensors.forget_positions()
    modes = _tensors.PositionMode
    before = _tensors.set_position_mode(modes.MOVING if seed % 3 == 0 else modes.LEARNED)
    try:
        yield
    finally:
        _tensors.set_position_mode(before)


def run_program(seed, reference="cpu"):
    """Raises if XLA differs from the reference. Gives whether a launch was refused."""
    program = Program(seed, reference)
    steps = [program.view, program.compute, program.write, program.launch]
    steps += [program.allocate, program.launch_into_empty, program.sync]
    with torch.inference_mode(seed % 4 == 0), positions_for(seed):
        program.allocate()
        while program.launches < 3:
            program.rng.choices(steps, [45, 14, 10, 18, 6, 5, 2])[0]()
        # One graph, in place of one for each tensor.
        expected, actual = (
            torch.cat([pair[side].flatten() for pair in program.pool]) for side in (0, 1)
        )
        assert torch.equal(actual.cpu(), expected.cpu()), program.log
    return program.refusals > 0
