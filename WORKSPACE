workspace(name = "tensorferry")

# Bazel downloads nothing: `./dev setup` installs every library first.

load("//bazel:cuda_toolkit.bzl", "cuda_toolkit")
load("//bazel:system.bzl", "system_folder", "system_library", "system_program")

[
    local_repository(
        name = name,
        path = "bazel/native_rules",
    )
    for name in [
        "bazel_skylib",
        "rules_cc",
        "rules_java",
        "rules_python",
    ]
]

system_library(
    name = "absl",
    modules = [
        "absl_any_invocable",
        "absl_cleanup",
        "absl_flat_hash_map",
        "absl_status",
        "absl_statusor",
        "absl_str_format",
        "absl_strings",
        "absl_time",
    ],
)

system_library(
    name = "cli11",
    modules = ["CLI11"],
)

system_library(
    name = "gloo",
    linkopts = ["-lgloo"],
)

system_library(
    name = "grpc",
    modules = ["grpc++"],
)

system_library(
    name = "grpc_reflection",
    linkopts = ["-lgrpc++_reflection"],
)

system_library(
    name = "gtest",
    modules = ["gmock"],
)

system_library(
    name = "gtest_main",
    modules = ["gmock_main"],
)

system_library(
    name = "highway",
    # Hosts that lack AVX2 use the scalar code, which saves compiling each kernel twice more.
    defines = ["HWY_DISABLED_TARGETS=HWY_SSSE3+HWY_SSE4"],
    modules = [
        "libhwy",
        "libhwy-contrib",
    ],
)

system_library(
    name = "json",
    modules = ["nlohmann_json"],
)

system_library(
    name = "openssl",
    modules = ["openssl"],
)

system_library(
    name = "prometheus",
    modules = ["prometheus-cpp-core"],
)

system_library(
    name = "protobuf",
    modules = ["protobuf"],
)

system_library(
    name = "spdlog",
    modules = ["spdlog"],
)

system_library(
    name = "xxhash",
    modules = ["libxxhash"],
)

system_folder(
    name = "nanobind",
    build_file = "//bazel:nanobind.BUILD",
    variable = "FERRY_NANOBIND",
)

system_folder(
    name = "python_headers",
    build_file = "//bazel:python_headers.BUILD",
    variable = "FERRY_PYTHON_HEADERS",
)

cuda_toolkit(name = "cuda")

system_program(
    name = "clang_tidy",
    variable = "FERRY_CLANG_TIDY",
)
