"""Runs the images that ./dev has built, as a container runtime would."""

import contextlib
import json
import os
import signal
import subprocess

PATIENCE = 60
CROSSING = 2 * ((1 << 20) + 16)  # In the cluster check: two parcels, with their headers.


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def buildah(*words):
    store = ["--root", os.environ["FERRY_TEST_IMAGES"], "--storage-driver", "vfs"]
    return output("buildah", *store, *words).strip()


class Image:
    def __init__(self, name):
        self._container = buildah("from", f"localhost/{name}")
        self.root = buildah("mount", self._container)
        self.config = json.loads(buildah("inspect", self._container))["Docker"]["config"]

    def close(self):
        buildah("rm", self._container)


class Container:
    """Process 1 of its own PID, IPC and mount namespaces, with a read-only root.

    With no host, it has no network either. `mounts` maps its paths to ours, with ":ro" or not.
    """

    def __init__(
        self, image, command, environment, mounts, host=None, user=None, groups=(), capabilities=()
    ):
        words = ["bwrap", "--bind", image.root, "/", "--proc", "/proc", "--dev", "/dev"]
        for inside, outside in mounts.items():
            os.makedirs(image.root + os.path.dirname(inside), exist_ok=True)  # Or it is private.
            path, _, read_only = str(outside).partition(":")
            words += ["--ro-bind" if read_only else "--bind", path, inside]
        words += ["--remount-ro", "/", "--unshare-pid", "--unshare-ipc", "--as-pid-1", "--clearenv"]
        words += [] if host else ["--unshare-net"]
        words += ["--setenv", "PATH", "/usr/local/bin:/usr/bin"]
        for name, value in (
            dict(v.split("=", 1) for v in image.config["Env"]) | environment
        ).items():
            words += ["--setenv", name, value]
        uid, _, gid = str(user or image.config["User"] or 0).partition(":")
        become = ["setpriv", f"--reuid={uid}", f"--regid={gid or 0}", "--no-new-privs"]
        become += [f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"]
        kept = "".join(f",+{name.lower()}" for name in capabilities)
        become += [f"--bounding-set=-all{kept}", "--inh-caps=-all"]

        info, theirs = os.pipe()
        words += ["--info-fd", str(theirs), *become, *(command or image.config["Cmd"])]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        launch = host.launch if host else subprocess.Popen
        self.process = launch(words, pass_fds=[theirs], **pipes)
        os.close(theirs)
        with open(info) as reported:
            self._pidfd = os.pidfd_open(json.load(reported)["child-pid"])

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, number)

    def result(self):
        """Waits for a clean exit."""
        printed, errors = self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == 0, printed + errors
        return printed

    def close(self):
        self.signal(signal.SIGKILL)
        os.close(self._pidfd)
        with self.process:
            if not self.process.stderr.closed:
                print(self.process.stderr.read())
