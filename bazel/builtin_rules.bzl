"""The toolchain that Bazel generates loads two built-in rules by way of @rules_cc."""

def _export_rules(context):
    context.file("cc/BUILD.bazel")
    context.file("cc/defs.bzl", """
cc_toolchain = native.cc_toolchain
cc_toolchain_suite = native.cc_toolchain_suite
""")

builtin_rules_cc = repository_rule(implementation = _export_rules)
