"""A real Kubernetes API server. No controller or kubelet runs: `start_pod` stands in for them.

So nothing collects a deleted Job's pods, a foreground deletion never ends, and no status changes by itself.
"""

import base64
import copy
import json
import os
import re
import secrets
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.cluster.network import OFFLINE, after, program

BIN = Path(__file__).parents[2] / ".cluster" / "bin"
NAMESPACE = "training"
PORT = 6443
INDEX = "batch.kubernetes.io/job-completion-index"
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


def expand(text, variables):
    """As the kubelet does: `$$` is `$`, and `$(NAME)` stays as it is unless NAME is known."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


def pod_of(job, index):
    """What the Job controller would ask for."""
    assert job["spec"]["completionMode"] == "Indexed" and index < job["spec"]["completions"]
    name = job["metadata"]["name"]
    pod = {"apiVersion": "v1", "kind": "Pod"} | copy.deepcopy(job["spec"]["template"])
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job["metadata"]["uid"], "controller": True}
    pod["metadata"].update(
        generateName=f"{name}-{index}-", namespace=job["metadata"]["namespace"], ownerReferences=[owner]
    )
    for kind in ("labels", "annotations"):
        pod["metadata"].setdefault(kind, {})[INDEX] = str(index)
    pod["spec"]["hostname"] = f"{name}-{index}"
    variables = pod["spec"]["containers"][0].setdefault("env", [])
    # It comes last, so the other variables cannot refer to it.
    if all(variable["name"] != "JOB_COMPLETION_INDEX" for variable in variables):
        source = {"fieldRef": {"fieldPath": f"metadata.labels['{INDEX}']"}}
        variables.append({"name": "JOB_COMPLETION_INDEX", "valueFrom": source})
    return pod


class Kubernetes(ExitStack):
    def __init__(self, folder, network):
        super().__init__()
        self.folder = folder
        self.network = network
        self.host = network.address("n1")
        self.environment = {
            "KUBECONFIG": str(folder / "kubeconfig"),
            "KUBECACHEDIR": str(folder / "cache"),
            "PATH": f"{BIN}:{os.environ['PATH']}",
        }

    def start(self):
        assert (BIN / "kube-apiserver").exists(), "Kubernetes is missing: run tests/cluster/install.sh"
        folder = self.folder
        self._write_credentials()
        etcd = [BIN / "etcd", f"--data-dir={folder}/etcd"]
        ready = [BIN / "etcdctl", "endpoint", "health"]
        self.enter_context(self.network.serve("n1", etcd, folder / "etcd.log", ready))
        flags = {
            "etcd-servers": "http://127.0.0.1:2379",
            "advertise-address": self.host,
            "secure-port": PORT,
            "tls-cert-file": folder / "ca.crt",
            "tls-private-key-file": folder / "key",
            "token-auth-file": folder / "tokens",
            "authorization-mode": "RBAC",
            "service-cluster-ip-range": "10.96.0.0/16",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": folder / "ca.crt",
            "service-account-signing-key-file": folder / "key",
        }
        server = [BIN / "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
        ready = ["kubectl", "get", "--raw=/readyz"]
        self.enter_context(self.network.serve("n1", server, folder / "apiserver.log", ready, self.environment))
        self.kubectl("create", "namespace", NAMESPACE)
        self.kubectl("create", "serviceaccount", "default")

    def kubectl(self, *args, stdin=None):
        return self.network.run("n1", ["kubectl", *args], self.environment, stdin)

    def start_pod(self, job, index, node, log):
        """Creates a pod of an Indexed Job, as read from the server, and runs its first container on the node.

        This machine's files stand in for the image and the volumes. The process's `pod` is the Pod that was created.
        """
        pod = json.loads(self.kubectl("create", "-f", "-", "-o", "json", stdin=json.dumps(pod_of(job, index))))
        spec, container = pod["spec"], pod["spec"]["containers"][0]
        home = self.folder / pod["metadata"]["name"]
        home.mkdir()
        self._publish_names(pod, node)

        variables = self._variables(pod, node)
        argv = [expand(word, variables) for word in container["command"] + container.get("args", [])]
        image = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "HOME": home, "HOSTNAME": spec["hostname"]}
        assignments = [f"{name}={value}" for name, value in (image | OFFLINE | variables).items()]

        steps = [["hostname", spec["hostname"]], ["mount", "-t", "tmpfs", "tmpfs", "/var/run"]]
        if any(mount["mountPath"] == ACCOUNT for mount in container.get("volumeMounts", [])):
            steps += [["mkdir", "-p", ACCOUNT], ["cp", *self._write_account(pod, home), ACCOUNT]]
        command = [program("unshare"), "--uts", *after(steps, [program("env"), "-i", *assignments, *argv])]
        with log.open("a") as output:
            process = subprocess.Popen(
                self.network.command(node, command),
                cwd=container.get("workingDir", home),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.callback(process.wait)
        self.callback(process.kill)
        process.pod = pod
        return process

    def _write_credentials(self):
        """One key signs its own certificate and the service accounts' tokens."""
        folder = self.folder
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kubernetes -addext"
        files = ["-keyout", folder / "key", "-out", folder / "ca.crt"]
        self.network.run("n1", [*request.split(), f"subjectAltName=IP:{self.host}", *files])
        token = secrets.token_hex()
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": f"https://{self.host}:{PORT}", "certificate-authority": str(folder / "ca.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin", "namespace": NAMESPACE}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))

    def _write_account(self, pod, folder):
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        binding = ["--bound-object-kind=Pod", f"--bound-object-name={name}"]
        token = self.kubectl("create", "token", pod["spec"]["serviceAccountName"], "-n", namespace, *binding)
        (folder / "token").write_text(token.strip())
        (folder / "namespace").write_text(namespace)
        return folder / "token", folder / "namespace", self.folder / "ca.crt"

    def _get(self, pod, kind, name):
        """An object in the pod's namespace, or None."""
        text = self.kubectl("get", kind, name, "-n", pod["metadata"]["namespace"], "--ignore-not-found", "-o", "json")
        return json.loads(text) if text else None

    def _publish_names(self, pod, node):
        hostname, subdomain = pod["spec"]["hostname"], pod["spec"].get("subdomain")
        self.network.remove_name(hostname)
        self.network.add_name(hostname, node, seen_from=[node])
        if not subdomain:
            return
        service = (self._get(pod, "service", subdomain) or {}).get("spec", {})
        selector = service.get("selector")
        selected = selector and selector.items() <= pod["metadata"]["labels"].items()
        namespace = pod["metadata"]["namespace"]
        for suffix in ("", f".{namespace}", f".{namespace}.svc", f".{namespace}.svc.cluster.local"):
            if selected and service.get("clusterIP") == "None":
                self.network.add_name(f"{hostname}.{subdomain}{suffix}", node)
            else:
                self.network.remove_name(f"{hostname}.{subdomain}{suffix}")

    def _variables(self, pod, node):
        container = pod["spec"]["containers"][0]
        variables = {"KUBERNETES_SERVICE_HOST": self.host, "KUBERNETES_SERVICE_PORT": str(PORT)}
        for source in container.get("envFrom", []):
            kind = "secret" if "secretRef" in source else "configMap"
            values = self._values(pod, kind, source[f"{kind}Ref"])
            variables |= {source.get("prefix", "") + key: value for key, value in values.items()}
        for variable in container["env"]:
            name, source = variable["name"], variable.get("valueFrom")
            if not source:
                variables[name] = expand(variable.get("value", ""), variables)
            elif "fieldRef" in source:
                variables[name] = self._field(pod, node, source["fieldRef"]["fieldPath"])
            else:
                kind = "secret" if "secretKeyRef" in source else "configMap"
                reference = source[f"{kind}KeyRef"]
                values = self._values(pod, kind, reference)
                if reference["key"] in values or not reference.get("optional"):
                    variables[name] = values[reference["key"]]
        return variables

    def _values(self, pod, kind, reference):
        found = self._get(pod, kind, reference["name"])
        assert found or reference.get("optional"), f"the pod cannot start without the {kind} {reference['name']}"
        data = (found or {}).get("data", {})
        return {key: base64.b64decode(value).decode() for key, value in data.items()} if kind == "secret" else data

    def _field(self, pod, node, path):
        if match := re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", path):
            return pod["metadata"][match[1]].get(match[2], "")
        address = self.network.address(node)
        placed = {"spec.nodeName": node, "status.podIP": address, "status.hostIP": address}
        section, key = path.split(".")
        return placed.get(path) or pod[section][key]
