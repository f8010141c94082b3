"""Writes ROOT/compile_commands.json from the output of `bazel aquery`, on standard input.

usage: compile_commands.py ROOT EXECUTION_ROOT
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

# Clang's tools cannot read GCC's precompiled headers, and lack some of its flags.
_DROPPED_WITH_VALUE = {"-include", "-MF", "-o", "-c"}
_DROPPED_PREFIXES = ("-MD", "-Werror", "--param", "-frandom-seed", "-fno-canonical-system-headers")


def flags_for_editors(arguments: list[str], execution_root: Path) -> Iterator[str]:
    """Each build relinks the execution root's external/, so this points behind the links."""
    words = iter(arguments)
    for word in words:
        if word in _DROPPED_WITH_VALUE:
            next(words)
        elif word.startswith("bazel-out/"):
            yield str(execution_root / word)
        elif word.startswith("external/"):
            yield str(execution_root.parents[1] / word)
        elif not word.startswith(_DROPPED_PREFIXES):
            yield word


def main(root: Path, execution_root: Path) -> None:
    actions = json.load(sys.stdin)["actions"]
    unified = {}
    for action in actions:
        if action["mnemonic"] == "Unify":
            output, *sources = (word for word in action["arguments"] if word.endswith(".cc"))
            unified[output] = sources

    commands = {}
    for action in actions:
        if action["mnemonic"] == "CppCompile":
            arguments = action["arguments"]
            compiled = arguments[arguments.index("-c") + 1]
            flags = list(flags_for_editors(arguments, execution_root))
            for source in unified.get(compiled, [compiled]):
                if not source.startswith("bazel-out/"):
                    commands[source] = [*flags, "-c", source]

    entries = [
        {"directory": str(root), "file": source, "arguments": arguments}
        for source, arguments in sorted(commands.items())
    ]
    (root / "compile_commands.json").write_text(json.dumps(entries, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
