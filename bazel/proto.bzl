"""C++ from .proto files. Messages and services are separate targets: services compile slowly."""

def _generate(name, proto, imports, suffix, flags):
    stem = proto[:-len(".proto")]
    native.genrule(
        name = name + "_sources",
        srcs = [proto] + imports,
        outs = [stem + suffix + ".cc", stem + suffix + ".h"],
        cmd = "protoc -I. {} $(location {})".format(flags, proto),
        visibility = ["//visibility:private"],
    )
    return dict(srcs = [stem + suffix + ".cc"], hdrs = [stem + suffix + ".h"], tags = ["no-tidy"])

def ferry_proto(name, imports = [], service_visibility = None):
    """Defines `name` for the messages of name.proto, and `name_grpc` for its service.

    Args:
      name: the file's name without its ending.
      imports: names of the files in this package that it imports, directly or not.
      service_visibility: who may use the service's stub; None if no C++ does.
    """
    proto = name + ".proto"
    files = [other + ".proto" for other in imports]
    native.cc_library(
        name = name,
        deps = [":" + other for other in imports] + ["@protobuf"],
        **_generate(name, proto, files, ".pb", "--cpp_out=$(GENDIR)")
    )
    if service_visibility != None:
        plugin = "--plugin=protoc-gen-grpc=$$(command -v grpc_cpp_plugin) --grpc_out=$(GENDIR)"
        native.cc_library(
            name = name + "_grpc",
            copts = ["-O1"],  # Only stubs, and a third quicker to compile.
            visibility = service_visibility,
            deps = [":" + name, "@grpc"],
            **_generate(name + "_grpc", proto, files, ".grpc.pb", plugin)
        )

def all_generated(name):
    """The files of every `ferry_proto` above this call, for editors."""
    rules = [rule for rule in native.existing_rules() if rule.endswith("_sources")]
    native.filegroup(name = name, srcs = rules)
