"""The manifests, as an API server takes them. Their pods are then run by a kubelet of our own."""

import base64
import contextlib
import json
import re
import signal
from pathlib import Path

import pytest

from containers import CROSSING
from tls_etcd import TlsEtcd

PUBLISH = """
import sys, numpy, tensorferry
version = int(sys.argv[1])
with tensorferry.connect() as client:
    client.publish("m", {"w": numpy.full(1000, version)}, version, run="job").wait()
"""
FETCH = """
import sys, numpy, tensorferry
with tensorferry.connect() as client, client.fetch("m", int(sys.argv[1])) as got:
    print(*numpy.unique(numpy.asarray(got.tensors["w"])))
"""


@pytest.fixture
def apply(kubectl, deploy):
    """Applies overlays, and gives what the server has stored: Secrets by name, others by kind."""

    def objects_of(*overlays):
        objects = {}
        for overlay in overlays:
            flags = ["--validate=strict", "--warnings-as-errors", "--output=json"]
            made = json.loads(kubectl("apply", *flags, "-k", deploy / "kubernetes" / overlay))
            for one in made.get("items", [made]):
                objects[one["metadata"]["name"] if one["kind"] == "Secret" else one["kind"]] = one
        return objects

    yield objects_of
    kubectl("delete", "jobs,daemonsets", "--all", "--namespace=tensorferry")


@pytest.fixture
def etcd(network, folder):
    """On the network's last host."""
    with contextlib.closing(TlsEtcd(network.hosts[-1], folder)) as started:
        assert started.get("any") is None
        yield started


@pytest.fixture
def apply_with_etcd(apply, kubectl, deploy, etcd, folder):
    """Like `apply`, but sets etcd's address and makes its Secret, as the docs tell a user to."""
    settings = deploy / "kubernetes/etcd/component/kustomization.yaml"
    join = f"JOIN=etcd://{etcd.endpoint}/test"
    edited, count = re.subn(r"JOIN=etcd://\S+", join, settings.read_text())
    assert count == 1
    settings.write_text(edited)
    (folder / "hosts").touch()
    docs = (Path(__file__).parents[2] / "docs/deploying.md").read_text().replace("\\\n", "")
    create = re.search(r"(?m)^kubectl (.* create secret .*)", docs)[1].split()

    def objects_of(*overlays):
        objects = apply(*overlays)
        assert not objects.keys() & {"Service", "StatefulSet"}
        # A policy for egress would have to name etcd.
        assert objects["NetworkPolicy"]["spec"]["policyTypes"] == ["Ingress"]
        secret = json.loads(kubectl(*create, "--dry-run=server", "--output=json", cwd=folder))
        return objects | {secret["metadata"]["name"]: secret}

    return objects_of


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


class Pod:
    def __init__(self, objects, kind, index, host, folder, run):
        self.spec, self._objects, self._host, self._run = pod_of(objects[kind]), objects, host, run
        self._fields = {
            "status.podIP": host.address,
            "spec.nodeName": f"node{index}",
            "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
        }
        self._hosts, self._volumes = folder / "hosts", {}
        for volume in self.spec["volumes"]:
            name = volume.get("hostPath", {}).get("path", kind + volume["name"]).replace("/", "-")
            path = self._volumes[volume["name"]] = folder / f"{host.address}{name}"
            path.mkdir(exist_ok=True)
            if "emptyDir" in volume:
                path.chmod(0o777)
            elif "secret" in volume:
                for key, value in objects[volume["secret"]["secretName"]]["data"].items():
                    (path / key).write_bytes(base64.b64decode(value))

    def start(self, container, command=None):
        environment = {}
        for source in container.get("envFrom", []):
            assert source["configMapRef"]["name"] == self._objects["ConfigMap"]["metadata"]["name"]
            environment |= self._objects["ConfigMap"]["data"]
        for one in container.get("env", []):
            field = one.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            environment[one["name"]] = self._fields[field] if field else one["value"]
        command = [
            re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], word)
            for word in command or container.get("command", [])
        ]
        mounts = {"/etc/hosts": self._hosts}
        for mount in container["volumeMounts"]:
            read_only = ":ro" * mount.get("readOnly", False)
            mounts[mount["mountPath"]] = f"{self._volumes[mount['name']]}{read_only}"
        context = self.spec["securityContext"] | container["securityContext"]
        user = (
            f"{context['runAsUser']}:{context.get('runAsGroup', 0)}"
            if "runAsUser" in context
            else None
        )
        return self._run(
            container["image"],
            command,
            environment,
            mounts,
            self._host,
            user=user,
            groups=context.get("supplementalGroups", ()),
            capabilities=context["capabilities"].get("add", ()),
        )

    def run(self):
        """Returns its last container, once any daemon has passed its probes."""
        for container in self.spec.get("initContainers", []) + self.spec["containers"]:
            started = self.start(container)
            if container["name"] == "ferryd":
                assert started.process.stdout.readline().startswith("ferryd ready")
                for probe in (value for key, value in container.items() if key.endswith("Probe")):
                    self.start(container, probe["exec"]["command"]).result()
            elif container not in self.spec["containers"]:
                started.result()
        return started


def assert_job_passes(trainers):
    for rank, trainer in enumerate(trainers):
        assert trainer.result().startswith(f"rank {rank} of 2: all is right; {CROSSING} bytes")


@pytest.mark.parametrize("overlays", [["daemonset", "trainer"], ["gpu", "trainer"], ["sidecar"]])
def test_the_pods_form_a_cluster_and_run_the_job(apply, overlays, network, folder, run):
    objects = apply(*overlays)
    coordinator, *nodes = network.hosts
    service = objects["Service"]
    labels = objects["StatefulSet"]["spec"]["template"]["metadata"]["labels"]
    assert service["spec"]["selector"].items() <= labels.items()
    (folder / "hosts").write_text(f"{coordinator.address} {service['metadata']['name']}\n")

    def run_on(hosts, kind):
        return [Pod(objects, kind, i, host, folder, run).run() for i, host in enumerate(hosts)]

    if "DaemonSet" in objects:
        run_on(nodes, "DaemonSet")  # Before their coordinator.
    run_on([coordinator], "StatefulSet")
    assert_job_passes(run_on(nodes, "Job"))

    guarded = objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"].items()
    for workload in (one for one in objects.values() if "template" in one.get("spec", {})):
        pod = json.dumps(pod_of(workload))
        assert not re.search('"(privileged|hostIPC|hostPID|hostNetwork)"', pod)
        if '"ferryd"' in pod:
            assert guarded <= workload["spec"]["template"]["metadata"]["labels"].items()


@pytest.mark.parametrize("network", [4], indirect=True)
def test_work_goes_on_after_the_elected_coordinator_is_killed(
    apply_with_etcd, etcd, network, folder, run
):
    objects = apply_with_etcd("etcd", "trainer")
    hosts = {f"node{i}": host for i, host in enumerate(network.hosts[:3])}
    daemons = {
        name: Pod(objects, "DaemonSet", i, host, folder, run).run()
        for i, (name, host) in enumerate(hosts.items())
    }

    def leader():
        return etcd.get("/tensorferry/test/leader")["leader_name"]

    def python(pod, source, version):
        return pod.start(pod.spec["containers"][0], ["python3", "-c", source, version]).result()

    victim = leader()
    del hosts[victim]
    pods = [Pod(objects, "Job", i, host, folder, run) for i, host in enumerate(hosts.values())]
    python(pods[0], PUBLISH, "1")

    assert leader() == victim
    daemons[victim].signal(signal.SIGKILL)
    daemons[victim].process.wait()
    python(pods[0], PUBLISH, "2")
    assert leader() in hosts
    for version in "2", "1":
        assert python(pods[1], FETCH, version).strip() == version
    assert_job_passes([pod.run() for pod in pods])


@pytest.mark.parametrize("resources", ["../gpu, ../trainer", "../sidecar"], ids=["gpu", "sidecar"])
def test_the_other_forms_take_the_etcd_component(
    apply_with_etcd, resources, deploy, etcd, network, folder, run
):
    mine = deploy / "kubernetes/mine"
    mine.mkdir(exist_ok=True)
    overlay = f"resources: [{resources}]\ncomponents: [../etcd/component]\n"
    (mine / "kustomization.yaml").write_text(overlay)
    objects = apply_with_etcd("mine")

    def run_all(kind):
        return [Pod(objects, kind, i, network.hosts[i], folder, run).run() for i in range(2)]

    if "DaemonSet" in objects:
        run_all("DaemonSet")
    assert_job_passes(run_all("Job"))
    assert etcd.get("/tensorferry/test/leader") is not None


def test_the_sidecar_form_meets_the_restricted_standard(apply, kubectl, deploy):
    apply("base")
    label = ["label", "namespace", "tensorferry"]
    kubectl(*label, "pod-security.kubernetes.io/warn=restricted")
    try:
        apply("sidecar")
        with pytest.raises(AssertionError, match="hostPath"):
            apply("daemonset")
    finally:
        kubectl(*label, "pod-security.kubernetes.io/warn-")
