"""The images, run as the compose file says; and the systemd unit."""

import json
import os
import re
import shutil
import signal

from containers import CROSSING, output


def test_the_compose_files_cluster_works_and_stops_cleanly(deploy, network, folder, run, images):
    words = ["docker-compose", "-f", deploy / "compose.yaml", "--profile=check", "config"]
    compose = json.loads(output(*words, "--format=json"))
    hosts = {f"node{i}": network.hosts[i] for i in range(2)}
    (folder / "hosts").write_text("".join(f"{h.address} {name}\n" for name, h in hosts.items()))

    def start(name, command=None):
        service, mounts = compose["services"][name], {"/etc/hosts": folder / "hosts"}
        for volume in service["volumes"]:
            path = mounts[volume["target"]] = folder / volume["source"]
            if not path.exists():  # A new volume is like the image's folder.
                like = os.stat(images(service["image"]).root + volume["target"])
                path.mkdir(like.st_mode), os.chown(path, like.st_uid, like.st_gid)
        for secret in service.get("secrets", []):
            mounts[secret["target"]] = compose["secrets"][secret["source"]]["file"] + ":ro"
        command = command or service.get("command")
        # Of those that Docker gives by default, a root trainer needs this one.
        kept = [] if "cap_drop" in service else ["DAC_OVERRIDE"]
        environment, host = service["environment"], hosts.get(name)
        return run(service["image"], command, environment, mounts, host, capabilities=kept)

    daemons = {name: start(name) for name in hosts}
    for daemon in daemons.values():
        assert daemon.process.stdout.readline().startswith("ferryd ready")
    start("node1", images("tensorferry").config["Healthcheck"]["Test"][1:]).result()

    for rank, trainer in enumerate([start("trainer0"), start("trainer1")]):
        assert trainer.result().startswith(f"rank {rank} of 2: all is right; {CROSSING} bytes")
    assert re.search("node1 +node1:7070 +serving", start("node0", ["ferry", "status"]).result())
    assert re.search("ok +peer", start("node1", ["ferry", "doctor"]).result())

    # Its process has no number in the daemon's namespace.
    hold = "import tensorferry as f, signal; g = f.connect().group('g', 0, 2); print(flush=True)"
    victim = start("trainer0", ["python3", "-c", hold + "; signal.pause()"])
    wait = (
        hold.replace("0, 2", "1, 2") + "\ntry: g.barrier()\nexcept f.PeerLost as e: print(e.ranks)"
    )
    survivor = start("trainer1", ["python3", "-c", wait])
    victim.process.stdout.readline()
    victim.signal(signal.SIGKILL)
    assert survivor.result().split() == ["[0]"]

    for daemon in daemons.values():
        daemon.signal(signal.SIGTERM)
        daemon.result()


def test_the_nccl_image_opens_nccl(run, folder):
    folder.chmod(0o1777)
    report = run("tensorferry-nccl", ["ferry", "doctor"], {}, {"/tmp": folder}).result()
    assert re.search(r"ok +nccl +NCCL 2\.", report), report


def test_systemd_accepts_the_unit(deploy, images, folder):
    unit = (deploy / "systemd/ferryd.service").read_text()
    shutil.copy(images("tensorferry").root + "/usr/local/bin/ferryd", folder)
    (folder / "ferryd.service").write_text(unit.replace("/usr/local/bin", str(folder)))
    # It only warns of a line that it does not understand.
    assert output("sh", "-c", 'systemd-analyze verify "$0" 2>&1', folder / "ferryd.service") == ""
