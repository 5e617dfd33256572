"""Threads, long runs and abrupt ends."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import add, affine, assert_equal, over, xla


def test_eight_threads_launch_at_once():
    def work(number):
        x = torch.randint(1, 99, (50,), generator=torch.Generator().manual_seed(number)).float()
        value = step = xla(x)
        for _ in range(12):
            out = torch.empty_like(value)
            over(add, x, value, step, out)
            over(affine, x, out, out, 1, float(number))
            value = out
        assert_equal(value, 13 * x + 12 * number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_memory_stays_flat_while_scalars_change(run_program, on_gpu):
    # On a busy GPU, the process still gains threads, and their memory, for some hundreds of steps.
    warm_up, steps, launches = (600, 750, 100) if on_gpu else (60, 180, 10)
    process = run_program(
        f"""
        import ctypes, json, torch, torch_xla, torch_xla_triton
        from support import affine, compilations, xla
        torch_xla_triton.init()

        def usage():
            # The first read takes memory once, and malloc keeps what each thread has freed.
            assert x.tolist() == [3 + total, 5 + total]
            torch_xla.core.xla_model.wait_device_ops()
            device = torch_xla.core.xla_model.get_memory_info()["bytes_used"] if {on_gpu} else 0
            compiled = compilations()
            ctypes.CDLL(None).malloc_trim(0)
            return int(open("/proc/self/statm").read().split()[1]) * 4096, device, compiled

        x, total = xla([3, 5]), 0
        for step in range({warm_up + steps}):
            for launch in range({launches}):
                shift = 2 + step * {launches} + launch
                affine[(1,)](x, x, 1, shift, 2, BLOCK=2)
                total += shift
            torch_xla.sync()
            if step == {warm_up}:
                early = usage()
        print(json.dumps([late - start for late, start in zip(usage(), early)]))
        """
    )
    host_bytes, device_bytes, compilations = json.loads(process.stdout)
    assert host_bytes < 4 << 20
    assert device_bytes <= 64 << 10
    assert compilations == 0


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), signal.SIGINT)"])
def test_leaving_with_work_pending(run_program, ending):
    process = run_program(
        f"""
        import os, signal, torch, torch_xla, torch_xla_triton
        from support import affine, over
        torch_xla_triton.init()
        # A shell makes its background jobs ignore this signal.
        signal.signal(signal.SIGINT, signal.default_int_handler)

        x = torch.ones(1 << 16, device="xla")
        for _ in range(2):
            over(affine, x, x, x, 1, 1.0)
            torch_xla.sync()
        over(affine, x, x, x, 1, 1.0)
        {ending}
        """,
        check=False,
    )
    interrupted = ending != "pass"
    assert process.returncode in ((-2, 1) if interrupted else (0,)), process.stderr
    assert process.stderr.endswith("KeyboardInterrupt\n") == interrupted
