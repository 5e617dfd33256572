"""A fused kernel has one digest in every process, so that the cache has its graph."""


def test_a_digest_does_not_depend_on_which_kernel_is_compiled_first(run_program):
    source = """
        import os, torch_xla_triton

        torch_xla_triton.init()
        from torch_xla_triton.fusion import binaries

        text = "(x, STAGES: tl.constexpr):\\n    tl.store(x, {} * operations.rsqrt(tl.load(x)))\\n"
        digests = {}
        for factor in os.environ["ORDER"]:
            recipe = binaries.Recipe(text.format(factor), (("*fp32", True),), 1)
            digests[factor] = binaries.compile_all([recipe])[0].digest
        print(digests["2"], digests["3"])
        """
    first, second = (run_program(source, ORDER=order).stdout for order in ("23", "32"))
    assert first == second and len(set(first.split())) == 2
