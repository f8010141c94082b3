# nanobind can use the stable ABI from Python 3.12, and one module then serves every later release.
HAS_STABLE_ABI = "@FOLDER@" not in ("python3.10", "python3.11")

cc_library(
    name = "python_headers",
    hdrs = glob(["**/*.h"]),
    defines = ["Py_LIMITED_API=0x030C0000"] if HAS_STABLE_ABI else [],
    includes = ["."],
    visibility = ["//visibility:public"],
)
