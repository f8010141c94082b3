"""Lets a file that GCC 12 has linked run with GCC 11's libstdc++, as manylinux_2_34 asks.

GCC 12 gave std::condition_variable::wait a new symbol version, which differs only in what happens
to a cancelled thread. Every libstdc++ still has the old one. Our programs, and Debian 12's Gloo and
spdlog, need nothing else that is as new.
"""

import io
import struct
from collections.abc import Iterator

from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashTable

_WAIT = "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"
_NEW, _OLD = "GLIBCXX_3.4.30", "GLIBCXX_3.4.11"


def _needed_versions(elf: ELFFile) -> Iterator[tuple[str, int, int]]:
    """Each version's name, its index, and the offset of its entry, which starts with a hash."""
    if (section := elf.get_section_by_name(".gnu.version_r")) is None:
        return
    library_offset = section["sh_offset"]
    for library, versions in section.iter_versions():
        offset = library_offset + library["vn_aux"]
        for version in versions:
            yield version.name, version["vna_other"], offset
            offset += version["vna_next"]
        library_offset += library["vn_next"]


def rebound(content: bytes) -> bytes:
    """The ELF file with the old version. Unchanged if any other symbol needs the new one."""
    elf = ELFFile(io.BytesIO(content))
    for name, index, offset in _needed_versions(elf):
        if name != _NEW:
            continue
        symbols = elf.get_section_by_name(".gnu.version").iter_symbols()
        if [symbol.name for symbol in symbols if symbol["ndx"] == index] == [_WAIT]:
            result = bytearray(content.replace(f"{_NEW}\0".encode(), f"{_OLD}\0".encode()))
            struct.pack_into("<I", result, offset, ELFHashTable.elf_hash(_OLD))
            return bytes(result)
    return content
