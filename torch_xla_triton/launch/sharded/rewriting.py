"""Gives each device its part of the launches that can be split. See Note [Sharded launches]."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torch_xla_triton import _C
from torch_xla_triton.kernel.footprint.ttir import Unproved
from torch_xla_triton.launch.sharded import inference, reporting, splits
from torch_xla_triton.launch.sharded.calls import Split, WholeLaunch
from torch_xla_triton.passes import inlining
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
    instructions, root = inlining.flat_entry(module, _is_launch, new_ids)
    by_id = {each.id: each for each in instructions}
    local = _on_shards(instructions, root)
    launches = (each for each in instructions if _is_launch(each) and each.id not in local)
    questions = {each.id: _question(each, build.partitions) for each in launches}
    if not any(split or watched for _, split, watched in questions.values()):
        return
    outputs = by_id[root].operand_ids if by_id[root].opcode == "tuple" else [root]
    results = [by_id[each] for each in outputs if each not in local]
    try:
        answers = inference.ask(module, instructions, results, questions, rehearsal, new_ids)
    except RuntimeError as error:
        # If the program itself is at fault, compiling it gives the better message.
        reporting.note_failure(error)
        return

    body, has_split = Body(new_ids), False
    for each in instructions:
        operands = [by_id[operand] for operand in each.operand_ids]
        if each.id in questions and _settle(body, each, operands, questions[each.id], answers):
            counters.add("TritonSplitLaunches")
            has_split = True
        else:
            body.instructions.append(each)
    if has_split:
        inlining.replace_entry(module, body.instructions, root)


backend.spmd_rewrites.append(split_launches)


def _is_launch(instruction: Any) -> bool:
    return instruction.custom_call_target == KERNEL_CALL


def _on_shards(instructions: list[Any], root: int) -> set[int]:
    """The values that are shards already, as in `shard_map`, and those that feed them."""
    local: set[int] = set()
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
