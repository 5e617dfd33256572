"""A cc_library for each header folder that `make build/headers.txt` has installed."""

_LIBRARY = """
cc_library(
    name = "{name}",
    hdrs = glob(["{name}/**/*.h"]),
    includes = ["{name}"],
    visibility = ["//visibility:public"],
)
"""

def _link_folders(context):
    libraries = []
    for line in context.read(context.workspace_root.get_child("build/headers.txt")).splitlines():
        name, folder = line.split(" ", 1)
        context.symlink(folder, name)
        libraries.append(_LIBRARY.format(name = name))
    context.file("BUILD.bazel", "".join(libraries))

python_package_headers = repository_rule(implementation = _link_folders, local = True)
