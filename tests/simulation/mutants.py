"""Shows that the simulation can fail: takes one fix at a time out of a copy of the sources."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# For each fault: a file in server/weights, the code there that prevents it, and what replaces that.
MUTANTS = {
    "a stale rank and a relaunch make one version": (
        "catalog/model_versions.cc",
        "pending.must_agree && pending.HasSeveralProcesses()",
        "false",
    ),
    "after a clock jump, a version is erased for its serial": (
        "catalog/committed_versions.cc",
        "!later->IsBeingWritten() && later->Follows(version)",
        "!later->IsBeingWritten()",
    ),
    "an older version is erased before the newer is verified": (
        "catalog/committed_version.cc",
        "DiskOf(part) == v1::DISK_STATE_VERIFIED",
        "DiskOf(part) >= v1::DISK_STATE_UNVERIFIED",
    ),
    "SIGTERM loses the last commit": (
        "store/inventory.cc",
        "is_draining_ = has_state_dir_;",
        "",
    ),
    "a dropped version comes back": (
        "common/drop_log.cc",
        "if (!is_new) return false;",
        "drops.clear(); if (is_new) return true;",
    ),
    "a new coordinator does not hear of the tags": (
        "store/inventory.cc",
        "marks_.CopyTo(*hello.mutable_marks());",
        "",
    ),
    "a tagged version leaves memory before it is on disk": (
        "catalog/committed_versions.cc",
        "(!is_pinned || holding.disk >= v1::DISK_STATE_UNVERIFIED)",
        "true",
    ),
    "an orphaned relay takes from its own descendant": (
        "catalog/relay_table.cc",
        "fill.ticket < own.ticket &&",
        "",
    ),
    "a deposed leader goes on": (
        "../cluster/mandate.cc",
        "return silent_count == 0 && !has_stranded_",
        "return !has_stranded_",
    ),
    "a new leader reuses serials": (
        "catalog/ledger.cc",
        "IsSerial(entry.reserved_serial())",
        "false",
    ),
    "a new leader does not hear of the drops": (
        "catalog/ledger.cc",
        "if (entry.has_drop()) drops_.Add(entry.drop());",
        "",
    ),
    "replicas do not serve": (
        "catalog/committed_version.cc",
        "return std::ranges::any_of(replicas,",
        "return std::ranges::all_of(replicas,",
    ),
}


def main():
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT)
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in listed.decode().splitlines():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
        for fault, (name, fix, instead) in MUTANTS.items():
            path = copy / "server/weights" / name
            source = path.read_text()
            assert source.count(fix) == 1, f"{name} no longer has `{fix}`"
            path.write_text(source.replace(fix, instead))
            run = subprocess.run([copy / "dev", "simulate"], capture_output=True, text=True)
            path.write_text(source)
            assert run.stdout, run.stderr
            print(f"{fault}:\n  {run.stdout.splitlines()[0] if run.returncode else 'NOT CAUGHT'}")
            missed += run.returncode == 0
        subprocess.run(["/usr/bin/bazel", "clean", "--expunge"], cwd=copy, capture_output=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
