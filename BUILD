package(default_visibility = ["//test/cpp:__pkg__"])

cc_library(
    name = "cuda",
    srcs = glob(["csrc/cuda/*.cc"]),
    hdrs = glob(["csrc/cuda/*.h"]),
    linkopts = [
        "-ldl",
        "-pthread",
    ],
)

cc_library(
    name = "ffi",
    srcs = glob(["csrc/ffi/*.cc"]),
    hdrs = glob(["csrc/ffi/*.h"]),
    deps = [
        ":cuda",
        "@headers//:jaxlib",
    ],
)

cc_library(
    name = "linking",
    hdrs = glob(["csrc/linking/*.h"]),
    linkopts = ["-ldl"],
)

cc_library(
    name = "pjrt",
    srcs = glob(["csrc/pjrt/*.cc"]),
    hdrs = glob(["csrc/pjrt/*.h"]),
    deps = [
        ":ffi",
        ":linking",
        "@headers//:xla-cpu-pjrt",
    ],
)

# torch_xla_triton._C, which is also the PJRT plugin.
cc_binary(
    name = "_C.so",
    srcs = ["csrc/bindings.cc"],
    # Without NDEBUG, pybind11 checks for the GIL at every reference count.
    copts = [
        "-DNDEBUG",
        "-fvisibility=hidden",
    ],
    linkshared = True,
    visibility = ["//visibility:public"],
    deps = [
        ":cuda",
        ":ffi",
        ":pjrt",
        "@headers//:pybind11",
        "@headers//:python",
    ],
)

# The code of torch_xla_triton._tensors. Only setup.py links it, since that needs libtorch.
cc_library(
    name = "torch",
    srcs = ["csrc/torch/unity.cc"],
    copts = [
        "-DAT_PER_OPERATOR_HEADERS",
        "-fno-access-control",
        "-fvisibility=hidden",
        "-isystem external/headers/torch/torch/csrc/api/include",
    ],
    textual_hdrs = glob(["csrc/torch/*"]),
    deps = [
        ":linking",
        "@headers//:pybind11",
        "@headers//:python",
        "@headers//:torch",
    ],
)
