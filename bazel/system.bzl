"""Repository rules for what the system provides."""

def _pkg_config(ctx, option):
    if not ctx.attr.modules:
        return []
    result = ctx.execute(["pkg-config", option] + ctx.attr.modules)
    if result.return_code != 0:
        fail("{}Run ./dev setup, which installs what is missing.".format(result.stderr))
    return [word for word in result.stdout.replace("\n", " ").split(" ") if word]

def _system_library(ctx):
    cflags = _pkg_config(ctx, "--cflags")

    # Bazel does not track system headers. With the version on the command line, an upgrade
    # invalidates cached objects.
    version = "FERRY_{}_VERSION={}".format(
        ctx.name.upper(),
        hash(" ".join(_pkg_config(ctx, "--modversion"))),
    )
    includes = []
    for flag in cflags:
        if flag.startswith("-I"):
            includes.append("include{}".format(len(includes)))
            ctx.symlink(flag[2:], includes[-1])
    ctx.file("BUILD.bazel", """cc_library(
    name = {name},
    hdrs = glob(["include*/**"]),
    defines = {defines},
    includes = {includes},
    linkopts = {linkopts},
    visibility = ["//visibility:public"],
)
""".format(
        name = repr(ctx.name),
        defines = [flag[2:] for flag in cflags if flag.startswith("-D")] + ctx.attr.defines + [version],
        includes = includes,
        linkopts = _pkg_config(ctx, "--libs") + ctx.attr.linkopts,
    ))

system_library = repository_rule(
    doc = "One cc_library, named as the repository, from pkg-config modules or plain link flags.",
    implementation = _system_library,
    attrs = {
        "defines": attr.string_list(),
        "linkopts": attr.string_list(),
        "modules": attr.string_list(),
    },
    environ = ["PKG_CONFIG_PATH"],
    local = True,
)

def _system_program(ctx):
    path = ctx.os.environ.get(ctx.attr.variable)
    if not path or not ctx.path(path).exists:
        fail("{} is not installed. Run ./dev lint, which installs it.".format(ctx.name))
    ctx.file("run", "#!/bin/sh\nexec '{}' \"$@\"\n".format(path.replace("'", "'\\''")))
    ctx.file("BUILD.bazel", "exports_files([\"run\"])\n")

system_program = repository_rule(
    doc = "A script `run` that starts the program whose path is in an environment variable.",
    implementation = _system_program,
    attrs = {"variable": attr.string(mandatory = True)},
    environ = ["FERRY_CLANG_TIDY"],
    local = True,
)

def _system_folder(ctx):
    path = ctx.os.environ.get(ctx.attr.variable)
    if not path or not ctx.path(path).exists:
        fail("This clone is not set up: {} is missing. Run ./dev setup, once.".format(ctx.name))
    for entry in ctx.path(path).readdir():
        ctx.symlink(entry, entry.basename)
    ctx.template("BUILD.bazel", ctx.attr.build_file, {"@FOLDER@": ctx.path(path).basename})

system_folder = repository_rule(
    doc = "The folder whose path is in an environment variable, with a BUILD file of ours, " +
          "in which @FOLDER@ stands for the folder's name.",
    implementation = _system_folder,
    attrs = {
        "build_file": attr.label(mandatory = True),
        "variable": attr.string(mandatory = True),
    },
    environ = [
        "FERRY_NANOBIND",
        "FERRY_PYTHON_HEADERS",
    ],
    local = True,
)
