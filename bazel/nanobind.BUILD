cc_library(
    name = "nanobind",
    srcs = ["src/nb_combined.cpp"],
    hdrs = glob([
        "ext/robin_map/include/**",
        "include/**",
    ]),
    copts = [
        "-fno-strict-aliasing",
        "-fvisibility=hidden",
        "-w",
    ],
    includes = [
        "ext/robin_map/include",
        "include",
    ],
    local_defines = ["NB_COMPACT_ASSERTIONS"],
    textual_hdrs = glob(["src/*"]),
    visibility = ["//visibility:public"],
    deps = ["@python_headers"],
)
