"""Compiles the sources of one target together, so that their headers are parsed only once."""

UnifiedInfo = provider(doc = "The files that a unified source was made from.", fields = ["sources"])

def _unified_source(ctx):
    ctx.actions.run_shell(
        inputs = ctx.files.srcs,
        outputs = [ctx.outputs.out],
        arguments = [ctx.outputs.out.path] + [source.path for source in ctx.files.srcs],
        # With #line, errors and debuggers name the real files.
        command = 'out=$1; shift; for file; do echo "#line 1 \\"$file\\""; cat "$file"; done >"$out"',
        mnemonic = "Unify",
    )
    return [UnifiedInfo(sources = ctx.files.srcs)]

_unified = rule(
    implementation = _unified_source,
    attrs = {"out": attr.output(), "srcs": attr.label_list(allow_files = [".cc"])},
)

def unified(name, srcs):
    """Returns `srcs` for the target `name`, with all .cc files joined into one.

    Their names in anonymous namespaces must differ. clang-tidy still takes each file alone.
    """
    sources = [file for file in srcs if file.endswith(".cc")]
    is_test = any([file.endswith("_test.cc") for file in sources])

    # --per_file_copt goes by the endings of both the file's name and its rule's.
    out = name + (".unified_test.cc" if is_test else ".unified.cc")
    _unified(name = "make_" + out, srcs = sources, out = out, visibility = ["//visibility:private"])
    return [":make_" + out] + [file for file in srcs if file not in sources]
