"""Rules that arrange built files for a package."""

def copy(name, src, out):
    native.genrule(name = name, srcs = [src], outs = [out], cmd = "cp $< $@")

def _cc_tarball(ctx):
    info = cc_common.merge_cc_infos(cc_infos = [dep[CcInfo] for dep in ctx.attr.deps])
    headers = [
        header
        for header in info.compilation_context.headers.to_list()
        if not header.owner.workspace_name
    ]
    archives = [
        library.pic_static_library
        for linker_input in info.linking_context.linker_inputs.to_list()
        for library in linker_input.libraries
    ]
    places = {header: "include/tensorferry/" + header.short_path for header in headers}
    places.update({program: "bin/" + program.basename for program in ctx.files.programs})
    places[ctx.file.pkg_config] = "lib/pkgconfig/" + ctx.file.pkg_config.basename

    tarball = ctx.actions.declare_file(ctx.label.name + ".tar.gz")
    top = tarball.path + ".tree/" + ctx.label.name
    merge = ["create {}/lib/libtensorferry.a".format(top)]
    merge += ["addlib " + archive.path for archive in archives] + ["save"]
    steps = ["install -D -m {} {} {}/{}".format(
        755 if place.startswith("bin/") else 644,
        file.path,
        top,
        place,
    ) for file, place in places.items()]
    steps += [
        "ar -M <<END\n{}\nEND".format("\n".join(merge)),
        "tar --sort=name --owner=0 --group=0 -czf {} -C {}/.. {}".format(tarball.path, top, ctx.label.name),
        "rm -r {}.tree".format(tarball.path),
    ]
    ctx.actions.run_shell(
        inputs = places.keys() + archives,
        outputs = [tarball],
        command = "\n".join(["set -e"] + steps),
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([tarball]))]

cc_tarball = rule(
    doc = "Libraries as one static archive, with their headers, a pkg-config file and programs.",
    implementation = _cc_tarball,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "pkg_config": attr.label(allow_single_file = True),
        "programs": attr.label_list(allow_files = True),
    },
)
