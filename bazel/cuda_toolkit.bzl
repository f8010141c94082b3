"""Finds the CUDA toolkit. The build takes only nvcc and headers from it, and links nothing."""

def _find_home(ctx):
    home = ctx.os.environ.get("FERRY_CUDA_HOME")
    if home:
        return None if home == "none" else home
    nvcc = ctx.which("nvcc")
    return str(nvcc.realpath.dirname.dirname) if nvcc else None

def _cuda_toolkit(ctx):
    home = _find_home(ctx)
    version = ""
    if home:
        nvcc = home + "/bin/nvcc"
        if "sm_100" not in ctx.execute([nvcc, "--list-gpu-code"]).stdout:
            fail("{} is missing, or older than CUDA 12.8. Run ./dev cuda, or set FERRY_CUDA_HOME=none.".format(nvcc))
        version = ctx.execute([nvcc, "--version"]).stdout
        ctx.symlink(home + "/include", "include")

        # With the version in the script, an upgrade invalidates cached kernels.
        ctx.file("nvcc", "#!/bin/sh\n# {}\nexec '{}' \"$@\"\n".format(hash(version), nvcc.replace("'", "'\\''")))
    ctx.file("toolkit.bzl", "HAVE_CUDA = {}\n".format(bool(home)))
    ctx.file("BUILD.bazel", """exports_files(["nvcc"])

cc_library(
    name = "cuda",
    hdrs = glob(["include/*.h", "include/*.hpp", "include/crt/*", "include/nv/**"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
""")

cuda_toolkit = repository_rule(
    doc = "The toolkit in $FERRY_CUDA_HOME, which may be `none`; or else that of the nvcc on PATH.",
    implementation = _cuda_toolkit,
    environ = ["FERRY_CUDA_HOME"],
    local = True,
)
