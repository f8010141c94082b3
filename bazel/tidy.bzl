"""Runs clang-tidy as a build action, so that an unchanged file costs nothing."""

load(":unified.bzl", "UnifiedInfo")

def _tidy(target, ctx):
    if CcInfo not in target or "no-tidy" in ctx.rule.attr.tags:
        return []
    context = target[CcInfo].compilation_context
    sources = []
    for src in getattr(ctx.rule.attr, "srcs", []):
        files = src[UnifiedInfo].sources if UnifiedInfo in src else src.files.to_list()
        sources += [file for file in files if file.extension == "cc"]

    flags = ["-std=c++20", "-DNDEBUG"] + ["-D" + define for define in context.defines.to_list()]
    flags += ["-iquote", "."]

    # Generated headers are not ours to tidy.
    for directory in [ctx.bin_dir.path] + context.system_includes.to_list():
        flags += ["-isystem", directory]

    # As modules, the common headers are parsed once, which halves the time.
    flags += ["-fmodules", "-fno-implicit-module-maps", "-fmodules-cache-path=bazel-out/tidy-modules"]
    flags += ["-fmodules-ignore-macro=" + define for define in context.defines.to_list()]

    stamps = []
    for source in sources:
        common = "bazel/common_headers/" + ("test" if source.basename.endswith("_test.cc") else "product")
        module = ["-include", common + ".h", "-fmodule-map-file=" + common + ".modulemap"]
        stamp = ctx.actions.declare_file("{}.{}.tidy".format(target.label.name, source.basename))
        ctx.actions.run_shell(
            inputs = depset([source, ctx.file._config] + ctx.files._common_headers, transitive = [context.headers]),
            tools = [ctx.file._program],
            outputs = [stamp],
            arguments = [stamp.path, ctx.file._program.path, "--quiet", source.path, "--"] + module + flags,
            command = 'stamp=$1; shift; "$@" >"$stamp" 2>&1 || { cat "$stamp"; exit 1; }',
            mnemonic = "ClangTidy",
            progress_message = "Tidying " + source.short_path,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(tidy = depset(stamps))]

tidy = aspect(
    implementation = _tidy,
    attrs = {
        "_common_headers": attr.label(default = "//bazel:common_headers"),
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
        "_program": attr.label(default = "@clang_tidy//:run", allow_single_file = True),
    },
)
