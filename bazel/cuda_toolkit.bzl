"""Finds the CUDA toolkit. The build takes only nvcc and headers from it, and links nothing."""

def _cuda_toolkit(ctx):
    home = ctx.os.environ.get("FERRY_CUDA_HOME")
    if not home:
        fail("This clone is not set up. Run ./dev setup, once.")
    version = ""
    if home != "none":
        nvcc = home + "/bin/nvcc"
        if "sm_100" not in ctx.execute([nvcc, "--list-gpu-code"]).stdout:
            fail("{} is missing, or older than CUDA 12.8. Run ./dev setup, without FERRY_CUDA_HOME.".format(nvcc))
        version = ctx.execute([nvcc, "--version"]).stdout
        ctx.symlink(home + "/include", "include")

        # With the version in the script, an upgrade invalidates cached kernels.
        ctx.file("nvcc", "#!/bin/sh\n# {}\nexec '{}' \"$@\"\n".format(hash(version), nvcc.replace("'", "'\\''")))
    ctx.file("toolkit.bzl", "HAVE_CUDA = {}\n".format(home != "none"))
    ctx.file("BUILD.bazel", """exports_files(["nvcc"])

cc_library(
    name = "cuda",
    hdrs = glob(["include/*.h", "include/*.hpp", "include/crt/*", "include/nv/**"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
""")

cuda_toolkit = repository_rule(
    doc = "The toolkit in $FERRY_CUDA_HOME, which may be `none`.",
    implementation = _cuda_toolkit,
    environ = ["FERRY_CUDA_HOME"],
    local = True,
)
