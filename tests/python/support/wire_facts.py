"""The public protocol as lines, each a fact that some client may rely on.

Run on a descriptor set, it prints them. A change breaks no one if all released facts still hold.
"""

import sys
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet


def facts(descriptors):
    """Daemons' own messages are left out, since unlike releases refuse each other."""
    found = set()
    for file in descriptors.file:
        if file.package == "ferry.v1" and not file.name.startswith("proto/peer"):
            found.update(_of_types(file.name, "", file.message_type, file.enum_type))
            for service in file.service:
                found.update(_of_method(file.name, service.name, one) for one in service.method)
    return {fact.removeprefix("proto/").replace(".ferry.v1.", "") for fact in found}


def _of_method(file, service, method):
    request = "stream " * method.client_streaming + method.input_type
    response = "stream " * method.server_streaming + method.output_type
    return f"{file} rpc {service}.{method.name}({request}) returns {response}"


def _of_types(file, scope, messages, enums):
    for enum in enums:
        for value in enum.value:
            yield f"{file} value {scope}{enum.name}.{value.name} = {value.number}"
    for message in messages:
        name = scope + message.name
        yield f"{file} message {name}"
        for field in message.field:
            yield f"{file} field {name}.{field.name} = {field.number}: {_type_of(message, field)}"
        yield from _of_types(file, name + ".", message.nested_type, message.enum_type)


def _type_of(message, field):
    words = ["repeated"] * (field.label == field.LABEL_REPEATED)
    if field.proto3_optional:
        words.append("optional")
    elif field.HasField("oneof_index"):
        words.append(f"oneof({message.oneof_decl[field.oneof_index].name})")
    words.append(field.type_name or FieldDescriptorProto.Type.Name(field.type)[5:].lower())
    if field.json_name.lower() != field.name.replace("_", ""):
        words.append(f"json({field.json_name})")
    return " ".join(words)


if __name__ == "__main__":
    print(*sorted(facts(FileDescriptorSet.FromString(Path(sys.argv[1]).read_bytes()))), sep="\n")
