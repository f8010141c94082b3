"""The manifests, as an API server takes them. Their pods are then run by a kubelet of our own."""

import base64
import json
import re

import pytest

from containers import CROSSING


@pytest.fixture
def apply(kubectl, deploy):
    """Applies overlays, and gives what the server has made of them, by kind."""

    def objects_of(*overlays):
        objects = {}
        for overlay in overlays:
            flags = ["--validate=strict", "--warnings-as-errors", "--output=json"]
            made = json.loads(kubectl("apply", *flags, "-k", deploy / "kubernetes" / overlay))
            objects |= {one["kind"]: one for one in made.get("items", [made])}
        return objects

    yield objects_of
    kubectl("delete", "jobs,daemonsets", "--all", "--namespace=tensorferry")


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
                assert volume["secret"]["secretName"] == objects["Secret"]["metadata"]["name"]
                for key, value in objects["Secret"]["data"].items():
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
    for rank, trainer in enumerate(run_on(nodes, "Job")):
        assert trainer.result().startswith(f"rank {rank} of 2: all is right; {CROSSING} bytes")

    guarded = objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"].items()
    for workload in (one for one in objects.values() if "template" in one.get("spec", {})):
        pod = json.dumps(pod_of(workload))
        assert not re.search('"(privileged|hostIPC|hostPID|hostNetwork)"', pod)
        if '"ferryd"' in pod:
            assert guarded <= workload["spec"]["template"]["metadata"]["labels"].items()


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
