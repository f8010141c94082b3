"""Compiles CUDA kernels into an image that the driver loads at run time."""

load("@cuda//:toolkit.bzl", "HAVE_CUDA")

_FLAGS = [
    "--fatbin",
    "-std=c++20",
    "-I.",
    "--expt-relaxed-constexpr",
    "--Werror=all-warnings",
    # A fused multiply-add would round differently from the CPU's kernels.
    "--fmad=false",
    "--ptxas-options=--verbose",
    "--generate-code=arch=compute_80,code=sm_80",
    "--generate-code=arch=compute_89,code=sm_89",
    # With the PTX, which the driver compiles for any later GPU.
    "--generate-code=arch=compute_90,code=[sm_90,sm_100,compute_90]",
]

def _fatbin(ctx):
    headers = [dep[CcInfo].compilation_context.headers for dep in ctx.attr.deps]
    ctx.actions.run_shell(
        inputs = depset([ctx.file.src], transitive = headers),
        tools = [ctx.file._nvcc],
        outputs = [ctx.outputs.image, ctx.outputs.report],
        arguments = [ctx.outputs.report.path, ctx.file._nvcc.path] + _FLAGS +
                    [ctx.file.src.path, "-o", ctx.outputs.image.path],
        command = 'report=$1; shift; "$@" 2>"$report" || { cat "$report"; exit 1; }',
        use_default_shell_env = True,
        mnemonic = "Nvcc",
        progress_message = "Compiling " + ctx.file.src.short_path,
    )

fatbin = rule(
    implementation = _fatbin,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "image": attr.output(),
        "report": attr.output(),
        "src": attr.label(allow_single_file = [".cu"]),
        "_nvcc": attr.label(default = "@cuda//:nvcc", allow_single_file = True),
    },
)

def cuda_kernels(name, srcs, symbol, deps):
    """A library that defines `extern "C" const char symbol[]` as the image of one .cu file.

    `name.ptxas` is what ptxas says of each kernel, and `name_source` serves a host compiler. With
    no toolkit the image is empty, and nothing can load it.
    """
    native.cc_library(name = name + "_source", textual_hdrs = srcs, deps = deps)
    if HAVE_CUDA:
        fatbin(
            name = name + "_fatbin",
            src = srcs[0],
            image = name + ".fatbin",
            report = name + ".ptxas",
            deps = deps,
        )
    native.genrule(
        name = name + "_embed",
        srcs = [name + ".fatbin"] if HAVE_CUDA else [],
        outs = [name + ".s"],
        cmd = """{{
  printf '.section .rodata\\n.balign 16\\n.globl {0}\\n.hidden {0}\\n{0}:\\n'
  od -An -v -tu8 -w64 $(SRCS) /dev/null | sed -E 's/ +/,/g; s/^,/.quad /'
  printf '.quad 0\\n.section .note.GNU-stack,"",@progbits\\n'
}} >$@""".format(symbol),
    )
    native.cc_library(name = name, srcs = [name + ".s"])
