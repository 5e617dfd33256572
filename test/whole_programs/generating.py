"""Writes a program from a seed. Each line runs on the CPU at once, which shows what may follow."""

import itertools
import random

import torch
from tensors.random_programs import BLOCK, RANK, repeats

from whole_programs import checking, templates, vocabulary
from whole_programs.checking import Line, is_leaf

SHAPES = [(4, 4), (4, 4), (2, 4), (3, 4), (6,), (2, 3, 4), ()]
DTYPES = [torch.float32] * 12 + [torch.int32, torch.int64, torch.bfloat16] * 2
DTYPES += [torch.float16, torch.float64, torch.bool, torch.complex64]
SHARDED_SHAPES = [(4, 4), (8, 4), (8, 4), (8, 3), (4, 8), (6, 4), (2, 4)]
SPECS = [(("a", "b"), None)] * 3 + [(("b", "a"), None), ("a", None), ("b", "a"), (None, "a")]
# Larger numbers could round differently, or overflow.
LARGEST = 10_000


class Writer:
    """Variables start with a letter for their kind: `t` is a tensor, `m` a model, and so on."""

    def __init__(self, seed, without):
        self.rng, self.run, self.lines = random.Random(seed), checking.Run("cpu"), []
        self.numbers, self.without = itertools.count(), without
        self.thread = 0
        # While two threads run: the one that may use each memory, or 0 if both may read it.
        self.owners = {}
        # The first thread's variables, which the second may not wait for.
        self.hidden = set()

    def add(self, source):
        if is_valid := self.run.execute(source):
            self.lines.append(Line(source, self.thread))
        if self.thread:
            for tensor in self.run.live_tensors().values():
                self.owners.setdefault(tensor.untyped_storage(), self.thread)
        return is_valid

    def assign(self, kind, expression):
        name = f"{kind}{next(self.numbers)}"
        return name if self.add(f"{name} = {expression}") else None

    def pick(self, kind, condition=lambda value: True):
        """Raises IndexError if there is none, which ends the step."""
        variables = [pair for pair in self.run.own().items() if pair[0] not in self.hidden]
        return self.rng.choice([n for n, value in variables if n[0] == kind and condition(value)])

    def tensor(self, condition=lambda tensor: True, written=False):
        def fits(tensor):
            if self.thread:
                owner = self.owners[tensor.untyped_storage()]
                if not (owner == self.thread or (owner == 0 and not written)):
                    return False
            is_small = 0 < tensor.numel() <= BLOCK and tensor.dim() <= RANK
            is_tame = is_small and abs(tensor.data * 1).max() < LARGEST
            return is_tame and condition(tensor) and not (written and repeats(tensor))

        return self.pick("t", fits)

    def alike(self, name, condition=lambda tensor: True, apart=False, written=False):
        """A tensor of the same shape and dtype, which is made if there is none."""
        first = self.run.variables[name]

        def fits(other):
            shares = other.untyped_storage() is first.untyped_storage()
            is_alike = (other.shape, other.dtype) == (first.shape, first.dtype)
            return is_alike and condition(other) and not (apart and shares)

        try:
            return self.tensor(fits, written)
        except IndexError:
            return self.upload(tuple(first.shape), first.dtype)

    def fill(self, templates, **names):
        return self.rng.choice(templates).format(n=self.rng.randint(2, 5), **names)

    def upload(self, shape, dtype=torch.float32):
        return self.assign("t", f"data({self.rng.randrange(99)}, {shape}, {dtype}).to(device)")

    # The steps.

    def create(self):
        shape, dtype = self.rng.choice(SHAPES), self.rng.choice(DTYPES)
        way = self.rng.randrange(6)
        if way == 0:
            self.assign(
                "t", f"torch.full({shape}, {self.rng.randint(0, 2)}, dtype={dtype}, device=device)"
            )
        elif way == 1:
            host = self.assign("h", f"data({self.rng.randrange(99)}, {shape}, {dtype})")
            self.assign("t", f"{host}.to(device, copy=True)")
            self.add(f"{host}.add_(1)")
        elif (name := self.upload(shape, dtype)) and way == 2:
            self.add(f"{name}.requires_grad_()")

    def copy(self):
        self.assign("t", self.fill(templates.COPIES, x=self.tensor()))

    def alias(self):
        self.assign("t", self.fill(templates.ALIASES, x=self.tensor()))

    def compute(self):
        x = self.tensor()
        self.assign("t", self.fill(templates.RESULTS, x=x, y=self.alike(x)))

    def write(self):
        x = self.tensor(written=True)
        statement = self.fill(templates.WRITES, x=x, y=self.alike(x, apart=True))
        if self.rng.random() < 0.3 or not self.add(statement):
            mode = self.rng.choice(["no_grad", "no_grad", "inference_mode"])
            self.add(f"with torch.{mode}(): {statement}")

    def rebind(self):
        x = self.tensor(lambda tensor: is_leaf(tensor) and not tensor._is_view(), written=True)
        ways = [
            "{x}.data = {y}.detach()",
            "{x}.data = {y}.detach().clone()",
            "{x}.data, {y}.data = {y}.data, {x}.data",
            "with torch.no_grad(): {x}.set_({y})",
            "{x}.grad = {y}.detach().clone()",
        ]
        self.add(self.fill(ways, x=x, y=self.alike(x, written=True)))

    def reshape(self):
        self.add(self.fill(templates.RESHAPINGS, x=self.tensor(written=True)))

    def forget(self):
        self.add(f"del {self.tensor(written=bool(self.thread))}")

    def read(self):
        self.add(f"see({next(self.numbers)}, {self.fill(templates.READS, x=self.tensor())})")

    def sync(self):
        self.add(self.rng.choice(["sync()", "sync()", "sync(wait=True)"]))

    def copy_several(self):
        pair = f"[{self.tensor()}, {self.tensor()}]"
        if self.rng.random() < 0.5:
            self.unpack(f"copy.deepcopy({pair})", 2)
            return
        ways = ["saved({x})", "saved({x}, _use_new_zipfile_serialization=False)"]
        self.assign("f", self.fill(ways, x=pair))
        if not self.thread:
            ways = ["load({x})", "load({x}, map_location=device)"]
            self.unpack(self.fill(ways, x=self.pick("f")), 2)

    def unpack(self, expression, count):
        names = "".join(f"t{next(self.numbers)}, " for _ in range(count))
        self.add(f"{names}= {expression}" if count else expression)

    def backward(self):
        x = self.tensor(lambda tensor: tensor.requires_grad)
        gradient = self.alike(x, lambda tensor: not tensor.requires_grad)
        ways = [
            "{x}.backward({y}, retain_graph=True)",
            "({x} * {y}).sum().backward(retain_graph=True)",
            "({x} * {x}).sum().backward()",
            "({x} * {x}).backward({y}, create_graph=True)",
            "checkpoint(torch.mul, {x}, {x}, use_reentrant=False).backward({y}, retain_graph=True)",
        ]
        self.add(self.fill(ways, x=x, y=gradient))
        if self.rng.random() < 0.5:
            leaf = self.tensor(lambda tensor: is_leaf(tensor) and tensor.grad is not None)
            self.assign("t", f"{leaf}.grad")

    def launch(self):
        y = self.tensor(lambda tensor: tensor.dtype in (torch.float32, torch.int32), written=True)
        x, adds = self.alike(y), self.rng.random() < 0.5
        if not adds and self.rng.random() < 0.5:
            new = f"t{next(self.numbers)}"
            self.add(f"{new} = torch.empty_like({y}); launch({x}, {new}, 2, False)")
        else:
            self.add(f"launch({x}, {y}, {self.rng.randint(2, 5)}, {adds})")

    def shard(self, shape=None):
        shape, spec = shape or self.rng.choice(SHARDED_SHAPES), self.rng.choice(SPECS)
        return self.assign(
            "t", f"sharded(data({self.rng.randrange(99)}, {shape}).to(device), {spec})"
        )

    def launch_rows(self):
        """It may be split or not, by its views, its shardings and the rows that it reads."""
        y = self.tensor(lambda tensor: tensor.dim() == 2 and tensor.dtype == torch.float32, True)
        reach, way = self.rng.choice([0, 0, 0, 0, 1, -1, 2]), self.rng.randrange(4)
        if way == 0:
            self.add(f"launch_rows({y}, {y}, 0, False)")
        elif way == 1:
            new = f"t{next(self.numbers)}"
            self.add(f"{new} = torch.empty_like({y}); launch_rows({y}, {new}, {reach}, False)")
        else:
            x = (
                self.alike(y, apart=True)
                if way == 2
                else self.shard(tuple(self.run.variables[y].shape))
            )
            self.add(f"launch_rows({x}, {y}, {reach}, {self.rng.random() < 0.5})")

    def matrices(self, function, apart):
        def fits(tensor):
            is_matrix = tensor.dim() == 2 and min(tensor.shape) > 1
            return is_matrix and tensor.dtype == torch.float32 and not tensor.requires_grad

        written = function in vocabulary.WRITING
        a = self.tensor(fits, written)
        if not apart and self.rng.random() < 0.3:
            return a, self.fill(["{x}", "{x}.detach()", "{x}[:]", "{x}.data"], x=a)
        return a, self.alike(a, fits, apart, written)

    def call(self, callee, function, a, b):
        count = len(function(torch.ones(2, 2), torch.ones(2, 2)))
        self.unpack(f"{callee}({a}, {b})", count)

    def compiled(self):
        function = self.rng.choice(vocabulary.ONLY_READ + vocabulary.WRITING)
        callee = f"compiled({function.__name__}, {self.rng.choice([*vocabulary.COMPILERS])!r})"
        self.call(callee, function, *self.matrices(function, apart=False))

    def replayed(self):
        function = self.rng.choice(vocabulary.REPLAYED)
        a, b = self.matrices(function, apart=True)
        for _ in range(self.rng.randint(1, 3)):
            self.call(f"replayed({function.__name__})", function, a, b)

    def model(self):
        if any(name[0] == "m" for name in self.run.own()):
            return self.pick("m")
        model = self.assign("m", f"Model({self.rng.randrange(99)}).to(device)")
        optimizer = self.fill(templates.OPTIMIZERS, p=f"{model}.parameters()")
        self.add(f"o{model[1:]} = torch.optim.{optimizer}")
        return model

    def train(self):
        model, batch = self.model(), self.upload(self.rng.choice([(2, 4), (4, 4)]))
        names = {"m": model, "o": f"o{model[1:]}", "x": batch}
        if self.rng.random() < 0.4:
            self.assign("t", "train({m}, {o}, {x})".format(**names))
            return
        compiler = self.rng.choice([*vocabulary.COMPILERS])
        loss = self.rng.choice(["loss_of", f"compiled(loss_of, {compiler!r})"])
        self.add(f"{loss}({model}, {batch}).backward()")
        for ways in (["{o}.step()"], ["{o}.zero_grad()", "{o}.zero_grad(set_to_none=False)"]):
            if self.rng.random() < 0.8:
                self.add(self.fill(ways, **names))

    def change_model(self):
        model = self.model()
        self.add(self.fill(templates.MODEL_CHANGES, m=model, o=f"o{model[1:]}"))

    def replay_training(self):
        model = self.model()
        step = self.assign("r", f"replay(lambda x: train({model}, o{model[1:]}, x))")
        for _ in range(self.rng.randint(3, 5)):
            self.assign("t", f"{step}({self.upload((2, 4))})")
            self.take(BETWEEN_REPLAYS, self.rng.randint(0, 2))

    def checkpoint(self):
        model = self.model()
        owner = self.rng.choice([model, model, f"o{model[1:]}"])
        ways = [
            "{x}.state_dict()",
            "copy.deepcopy({x}.state_dict())",
            "load(saved({x}.state_dict()))",
        ]
        state = self.assign("s", self.fill(ways, x=owner))
        way = self.rng.randrange(4)
        if way == 0:
            self.train()
            self.add(f"{owner}.load_state_dict({state})")
        elif way == 1:
            self.assign("c", f"copy.deepcopy({model})")
        elif way == 2:
            self.assign(
                "t", self.fill(["{x}.first.weight.data", "{x}.first.bias.detach()"], x=model)
            )

    def threads(self):
        """Each thread has memories of its own, and both read the rest."""
        for name, tensor in self.run.live_tensors().items():
            self.owners.setdefault(tensor.untyped_storage(), self.rng.randrange(3))
            if name[0] != "t" or tensor.requires_grad:
                self.owners[tensor.untyped_storage()] = 1
        before = self.run.own().keys()
        for self.thread, steps in enumerate((FIRST_THREAD, SECOND_THREAD), 1):
            self.hidden = self.run.own().keys() - before
            self.take(steps, self.rng.randint(3, 6))
        self.thread, self.owners, self.hidden = 0, {}, set()
        self.add("pass  # Both threads end.")

    def take(self, steps, count):
        for step in self.rng.choices([*steps], [*steps.values()], k=count):
            try:
                if step.__name__ not in self.without:
                    step(self)
            except IndexError:
                self.create()


# Each step, and how often it is taken.
SECOND_THREAD = {
    Writer.create: 4,
    Writer.copy: 14,
    Writer.alias: 12,
    Writer.compute: 6,
    Writer.write: 18,
    Writer.forget: 3,
    Writer.read: 5,
    Writer.sync: 9,
    Writer.copy_several: 2,
    Writer.launch: 4,
}
FIRST_THREAD = SECOND_THREAD | {Writer.compiled: 5, Writer.train: 2, Writer.checkpoint: 2}
BETWEEN_REPLAYS = SECOND_THREAD | {Writer.checkpoint: 30, Writer.change_model: 20}
MAIN_THREAD = FIRST_THREAD | {
    Writer.reshape: 3,
    Writer.change_model: 1,
    Writer.replay_training: 0.15,
    Writer.backward: 6,
    Writer.rebind: 2,
    Writer.replayed: 0.5,
    Writer.threads: 1,
}
UNDER_SPMD = {
    Writer.shard: 4,
    Writer.launch_rows: 16,
    Writer.launch: 1,
    Writer.alias: 6,
    Writer.compute: 5,
    Writer.write: 4,
    Writer.read: 4,
    Writer.sync: 3,
    Writer.compiled: 1,
}


def program(seed, without=(), sharded=False):
    writer = Writer(seed, without)
    if sharded:
        writer.shard()
        steps = UNDER_SPMD
    else:
        writer.upload((4, 4))
        writer.create()
        # A program that leaves some steps out takes the others more often.
        steps = {step: weight for step, weight in MAIN_THREAD.items() if writer.rng.random() < 0.75}
    writer.take(steps, writer.rng.randint(6, 18))
    if writer.rng.random() < 0.9:
        writer.sync()  # Otherwise each tensor that is read at the end compiles a graph.
    return checking.without_invalid_lines(writer.lines)
