"""The new entry: a graph with calls in place of the values that they give."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch_xla_triton.fusion.calls import Call
from torch_xla_triton.fusion.graph import VIEWS, Graph, Value
from torch_xla_triton.passes import inlining
from torch_xla_triton.xla import proto

Node = Value | Call


class Program:
    def __init__(self, graph: Graph, calls: Iterable[Call]) -> None:
        self._root = graph.root
        self._givers = {value: call for call in calls for value in call.results}
        # Each comes after its inputs.
        self._inputs: dict[Node, list[Node]] = {}
        entered: set[Node] = set()
        waiting: list[Node] = [graph.root, *(v for v in reversed(graph.values) if not v.step.key)]
        while waiting:
            node = waiting.pop()
            giver = self._givers.get(node) if isinstance(node, Value) else None
            inputs: list[Node] = [giver] if giver else [*node.operands]
            if missing := [each for each in inputs if each not in self._inputs]:
                assert node not in entered, "a call depends on itself"
                entered.add(node)
                waiting += [node, *reversed(missing)]
            else:
                self._inputs[node] = inputs

    def reuse_buffers(self) -> None:
        """Lets each call overwrite the arrays that it is the last to read, as XLA's kernels do."""
        calls = [each for each in self._inputs if isinstance(each, Call)]
        wanted = {self._buffer(each) for call in calls for _, each in call.can_overwrite}
        # A set of readers is a bit mask.
        readers: defaultdict[Node, int] = defaultdict(int)
        done: dict[Node, int] = {}
        bit = 1
        for node, inputs in self._inputs.items():
            done[node] = 0
            for each in inputs:
                done[node] |= done[each]
            read = wanted.intersection(map(self._buffer, inputs))
            if read and self._buffer(node) is node:
                done[node] |= bit
                for each in read:
                    readers[each] |= bit
                bit <<= 1
        for call in calls:
            buffers = [self._buffer(each) for each in call.operands]
            for result, operand in call.can_overwrite:
                buffer = self._buffer(operand)
                is_last = not readers[buffer] & ~done[call] and buffers.count(buffer) == 1
                is_free = result not in call.reused and operand not in call.reused.values()
                if is_last and is_free and self._is_temporary(buffer):
                    call.reused[result] = operand

    def _buffer(self, node: Node) -> Node:
        while isinstance(node, Value) and node.opcode in VIEWS and node not in self._givers:
            node = node.operands[0]
        return node

    def _is_temporary(self, node: Node) -> bool:
        """XLA would copy a parameter. An item of another's tuple may be one, or be taken twice."""
        assert isinstance(node, Value)
        return node.opcode not in ("parameter", "constant", "get-tuple-element")

    def write(self, module: Any) -> None:
        new_ids, body = proto.new_ids(module), list[Any]()
        written: dict[Node, Any] = {}
        for node in self._inputs:
            if isinstance(node, Call):
                results = node.add_to(body, [written[each] for each in node.operands], new_ids)
                written.update(zip(node.results, results, strict=True))
            elif node not in written:
                operands = (written[each] for each in node.operands)
                written[node] = inlining.copied(node.step.instruction, next(new_ids), operands)
                body.append(written[node])
        entry = proto.entry_of(module)
        entry.root_id = written[self._root].id
        proto.replace_instructions(entry, body)
        others = [each for each in module.computations if each.id != entry.id]
        module.CopyFrom(inlining.with_computations(module, [*others, entry]))
