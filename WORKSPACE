# The next line turns off Bazel's default repositories, which download rules for Java and Python.
# __SKIP_WORKSPACE_SUFFIX__
workspace(name = "torch_xla_triton")

load("@bazel_tools//tools/cpp:cc_configure.bzl", "cc_configure")
load("@bazel_tools//tools/osx:xcode_configure.bzl", "xcode_configure")
load("//bazel:builtin_rules.bzl", "builtin_rules_cc")
load("//bazel:headers.bzl", "python_package_headers")

local_config_platform(name = "local_config_platform")

# Bazel ships the platforms repository, and its own tools know it by two names.
[
    local_repository(
        name = name,
        path = __embedded_dir__ + "/platforms",
    )
    for name in [
        "platforms",
        "internal_platforms_do_not_use",
    ]
]

load("@platforms//host:extension.bzl", "host_platform_repo")

host_platform_repo(name = "host_platform")

builtin_rules_cc(name = "rules_cc")

cc_configure()

# The C++ rules consult it on every system.
xcode_configure("@bazel_tools//tools/osx:xcode_locator.m")

python_package_headers(name = "headers")
