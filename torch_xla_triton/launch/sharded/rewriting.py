"""Gives each device its part of the launches that can be split. See Note [Sharded launches]."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torch_xla_triton import _C
from torch_xla_triton.kernel.footprint.ttir import Unproved
from torch_xla_triton.launch.sharded import inference, reporting, splits
from torch_xla_triton.launch.sharded.calls import Split, WholeLaunch
from torch_xla_triton.passes import batch, inlining
from torch_xla_triton.passes.batching import KERNEL_CALL
from torch_xla_triton.runtime import backend
from torch_xla_triton.xla import counters, proto, tiling
from torch_xla_triton.xla.arrays import Array
from torch_xla_triton.xla.building import Body
from torch_xla_triton.xla.custom_call import CustomCall


def split_launches(module: Any, rehearsal: _C.Rehearsal) -> None:
    """Leaves the program as it is unless some launch is split."""
    build = proto.CompileOptions.FromString(rehearsal.options).build
    everything = [each for c in module.computations for each in c.instructions]
    is_sharded = any(tiling.is_tiled(each.sharding) for each in everything)
    if build.shards_by_itself or not is_sharded or not any(map(_is_launch, everything)):
        return
    new_ids = proto.new_ids(module)
    flat = inlining.flattened(module, _is_launch, new_ids)
    entry, computations = flat.computations[-1], {each.id: each for each in flat.computations}
    questions = {
        each.id: _question(each, build.partitions) for each in _launches(entry, computations)
    }
    if not any(split or watched for _, split, watched in questions.values()):
        return
    try:
        answers = inference.ask(flat, questions, _on_shards(entry), rehearsal, new_ids)
    except RuntimeError as error:
        # If the program itself is at fault, compiling it gives the better message.
        reporting.note_failure(error)
        return

    has_split = False
    for computation in flat.computations:
        body, by_id = Body(new_ids), {each.id: each for each in computation.instructions}
        for each in computation.instructions:
            question, operands = questions.get(each.id), [by_id[i] for i in each.operand_ids]
            if question and _settle(body, each, operands, question, answers):
                counters.add("TritonSplitLaunches")
            else:
                body.instructions.append(each)
        if len(body.instructions) > len(by_id):
            proto.replace_instructions(computation, body.instructions)
            has_split = True
    if has_split:
        module.CopyFrom(flat)


backend.spmd_rewrites.append(split_launches)


def _is_launch(instruction: Any) -> bool:
    return instruction.custom_call_target in (KERNEL_CALL, batch.TARGET)


def _launches(computation: Any, computations: dict[int, Any]) -> Iterator[Any]:
    """Those on whole tensors, in it and in its loops."""
    local = _on_shards(computation)
    for each in computation.instructions:
        if each.id in local:
            continue
        if _is_launch(each):
            yield each
        elif each.opcode == "while" and each.shape.tuple_shapes:
            yield from _launches(computations[each.called_computation_ids[0]], computations)


def _on_shards(computation: Any) -> set[int]:
    """The values that are shards already, as in `shard_map`, and those that feed them."""
    local: set[int] = set()
    instructions, root = computation.instructions, computation.root_id
    for each in instructions:
        is_exit = each.custom_call_target == tiling.FROM_SHARDS
        if tiling.is_manual(each.sharding) or not (is_exit or local.isdisjoint(each.operand_ids)):
            local.add(each.id)
    for each in reversed(instructions):
        is_boundary = each.custom_call_target == tiling.TO_SHARDS
        if each.id in local and not is_boundary and (each.id, each.opcode) != (root, "tuple"):
            local.update(each.operand_ids)
    return local


def _question(instruction: Any, devices: int) -> inference.Question:
    # Without its id in its name, equal launches share one proof.
    call = CustomCall.from_instruction(instruction)
    launch = WholeLaunch(replace(call, name=call.name.partition(".")[0]))
    large = [i for i, each in enumerate(call.operands) if each.byte_count >= reporting.LARGE_BYTES]
    return inference.Question(launch, splits.best(launch, devices), large)


def _settle(
    body: Body,
    call: Any,
    operands: list[Any],
    question: inference.Question,
    answers: inference.Answers,
) -> bool:
    """Adds the split launch, if it is to be split, and reports what is gathered."""
    launch, split, refusal = question.launch, None, None
    devices = answers.get((call.id, inference.LINK))
    if question.split and devices is not None and len(devices) > 1:
        try:
            split = splits.prove(launch, question.split.axis, len(devices))
            _add_split(body, call, operands, launch, split, devices)
        except Unproved as obstacle:
            split, refusal = None, f"the kernel {obstacle}"
        except NotImplementedError as obstacle:
            split, refusal = None, str(obstacle)
    for operand in question.watched:
        if (tiles := answers.get((call.id, operand))) is not None:
            reporting.note_operand(launch, operand, tiles, split, refusal)
    return split is not None


def _add_split(
    body: Body,
    call: Any,
    operands: list[Any],
    launch: WholeLaunch,
    split: Split,
    devices: np.ndarray,
) -> None:
    """Row k of `devices` runs range k."""
    cuts = [
        tiling.in_runs(whole, devices) if buffer in split.following else (whole, tiling.REPLICATED)
        for buffer, whole in enumerate(launch.arrays)
    ]
    part = launch.part(split, [shard for shard, _ in cuts])

    whole_table = Array((part.table.size,), torch.int64)
    literal = {"shape": whole_table.to_proto(), "numbers": part.table.ravel().tolist()}
    table = body.add("constant", whole_table.to_proto(), literal=literal)
    inputs = [*zip(operands, cuts, strict=False), (table, tiling.in_runs(whole_table, devices))]
    shards = [
        tiling.to_shards(body, value, shard.to_proto(), how) for value, (shard, how) in inputs
    ]

    count = len(launch.call.results)
    local = part.call.instruction(next(body.new_ids), [each.id for each in shards], count > 1)
    manual = tiling.of_tuple([tiling.MANUAL] * count) if count > 1 else tiling.MANUAL
    local.MergeFrom(proto.Instruction(sharding=manual))
    body.instructions.append(local)

    results = []
    for index, whole in enumerate(launch.call.results):
        shard = body.item(local, index, sharding=tiling.MANUAL) if count > 1 else local
        _, how = cuts[len(operands) + index]
        results.append(tiling.from_shards(body, shard, whole.to_proto(), how))
    inference.take_place_of(body, call, results)
