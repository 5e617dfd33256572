"""Writes kernels from seeds, whose addresses and masks are random arithmetic."""

import importlib.util
import random

HEADER = """import triton
import triton.language as tl

@triton.jit
def kernel(x, table, a, b, c):
    p, q = tl.program_id(0), tl.program_id(1)
    rows, columns = tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :]
    zero = tl.zeros((4, 4), tl.int32)
    loaded = tl.load(table + rows * 4 + columns)
"""
SCALARS = ["p", "p", "q", "a", "b", "c", "tl.num_programs(0)", "(p * a)", "(p * 4)"]
TILES = ["rows", "columns", "(rows * b)", "(rows * 4 + columns)", "loaded", "tl.trans(loaded)"]
FORMS = [
    *["({x} + {y})"] * 6,
    *["({x} - {y})", "({x} * {n})"] * 2,
    *["({x} * {y})", "({x} // {n})", "({x} % {n})", "({x} // a)", "({x} % b)", "({x} + {n})"],
    *["({x} >> 1)", "({x} << 2)", "({x} & 3)", "({x} & 5)", "({x} | 1)", "({x} % (p + 1))"],
    *["tl.minimum({x}, {y})", "tl.maximum({x}, {y})", "tl.where({test}, {x}, {y})"],
    "(tl.where({test}, {x}, {y}) - tl.where({other}, {x}, {y}))",
    "({x} * 50).to(tl.int8).to(tl.int32)",
    "({x} - 2).to(tl.uint8).to(tl.int32)",
    "(({x} - 2).to(tl.uint32) % 7).to(tl.int32)",
    "({x}.to(tl.int64) * {n}).to(tl.int32)",
    "({x} * 1073741824 // 1073741824)",
]


class Writer:
    def __init__(self, seed):
        self.rng, self.lines, self.scalars = random.Random(seed), [], list(SCALARS)
        self.pointers = ["x"]

    def number(self, depth, is_tile):
        rng = self.rng
        if depth == 0 or rng.random() < 0.15:
            return rng.choice(TILES if is_tile and rng.random() < 0.5 else self.scalars)
        x, y = (self.number(depth - 1, is_tile) for _ in range(2))
        if is_tile and rng.random() < 0.08:
            return f"tl.trans({x} + zero)"
        form = rng.choice(FORMS)
        tests = {name: self.test(is_tile) for name in ("test", "other") if name in form}
        return form.format(x=x, y=y, n=rng.randint(2, 9), **tests)

    def test(self, is_tile, about=None, depth=1):
        rng = self.rng
        if depth and rng.random() < 0.4:
            left, right = (self.test(is_tile, about, depth - 1) for _ in range(2))
            return rng.choice([f"({left} & {right})"] * 2 + [f"({left} | {right})", f"(~{left})"])
        left = about if about and rng.random() < 0.8 else self.number(rng.randint(0, 1), is_tile)
        right = self.number(rng.randint(0, 1), is_tile and rng.random() < 0.2)
        if rng.random() < 0.1:
            left, right = f"({left} - 2).to(tl.uint32)", f"{right}.to(tl.uint32)"
        return f"({left} {rng.choice(['<', '<', '<=', '>', '>=', '==', '!='])} {right})"

    def add(self, level, line):
        self.lines.append("    " * level + line)

    def access(self, level):
        rng = self.rng
        inner, outer = self.number(rng.randint(0, 2), True), self.number(rng.randint(0, 2), False)
        mask = f", {self.test(True, inner)} & (zero == 0)" if rng.random() < 0.7 else ""
        pointer = f"({rng.choice(self.pointers)} + {outer})"
        if rng.random() < 0.1:
            pointer += ".to(tl.pointer_type(tl.int8))"
        self.add(level, f"tl.store({pointer} + ({inner} + zero), 1{mask})")

    def statement(self, level):
        rng, n = self.rng, len(self.lines)
        kind = rng.choice(["access", "for", "for", "while", "if", "return"][: (6, 5, 1)[level - 1]])
        if kind == "access":
            return self.access(level)
        if kind == "return":
            self.add(level, f"if {self.test(False, 'p', 0)}:")
            self.add(level + 1, "return")
            return self.statement(level)
        self.add(level, f"k{n}, y{n} = {self.number(1, False)}, x + {self.number(1, False)}")
        start, length = f"{self.number(1, False)} % 16", rng.choice(["a", "b", "c", "3"])
        if kind == "for":
            stop = rng.choice([f"{start} + {length}", f"tl.minimum({start} + {length}, c)", "c"])
            self.add(level, f"for i{n} in range({start}, {stop}, {rng.choice('1123a')}):")
        elif kind == "while":
            self.add(level, f"i{n} = {start}")
            self.add(level, f"while i{n} < {length}:")
            self.add(level + 1, f"i{n} += 2")
        else:
            self.add(level, f"if {self.test(False, depth=0)}:")
        self.scalars += [f"k{n}"] * 3
        self.pointers += [f"y{n}"] * 2
        outside = list(self.scalars), list(self.pointers)
        self.scalars += [f"i{n}"] * 5 * (kind != "if")
        self.statement(level + 1)
        self.scalars, self.pointers = outside
        for name in f"k{n}", f"y{n}":
            self.add(level + 1, f"{name} += {rng.choice(['1', 'a', '-2', '4', 'p', f'k{n} % 3'])}")
        if kind == "if" and rng.random() < 0.5:
            self.add(level, "else:")
            self.access(level + 1)
        if rng.random() < 0.3:
            self.access(level)


def kernel_for(seed, folder):
    """The kernel and its source."""
    writer = Writer(seed)
    writer.statement(1)
    path = folder / f"random_kernel_{seed}.py"
    path.write_text(HEADER + "\n".join(writer.lines) + "\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.kernel, path.read_text()
