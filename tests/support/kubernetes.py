"""A real Kubernetes control plane on loopback. It has no node, so its pods never run."""

import contextlib
import json
import os
import secrets
import subprocess

import yaml

from tests.support.loopback import PATIENCE
from tests.support.paths import DATA
from tests.support.product import wait_until
from tests.support.tools import conda_program, output_of, read_yaml, run
from validator.triton.process import free_port

STRICT = "--validate=strict"


def kubectl():
    return conda_program("kubernetes-client", "kubectl")


def private_environment(folder):
    """No program may find the developer's cluster, plugins or proxy."""
    path = f"{kubectl().parent}{os.pathsep}{os.defpath}"
    return {"PATH": path, "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}


class Cluster:
    def __init__(self, folder):
        self.environment = private_environment(folder)
        self.namespace = "default"

    def attempt(self, *arguments, objects=()):
        command = (kubectl(), "--namespace", self.namespace, *arguments)
        return run(*command, input=yaml.safe_dump_all(objects), env=self.environment)

    def kubectl(self, *arguments, objects=()):
        finished = self.attempt(*arguments, objects=objects)
        assert finished.returncode == 0, finished.stderr
        assert "PodSecurity" not in finished.stderr
        return finished.stdout

    def apply(self, *objects):
        self.kubectl("apply", STRICT, "--filename=-", objects=objects)

    def get(self, *what):
        found = json.loads(self.kubectl("get", *what, "--output=json"))
        return found.get("items", found)

    def enter_restricted_namespace(self):
        self.namespace = f"ml-{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace, "labels": labels}})
        wait_until(lambda: self.get("serviceaccounts"), PATIENCE)

    def define(self, definitions):
        self.kubectl("create", "--filename=-", objects=definitions)
        wait_until(lambda: all(_is_established(definition) for definition in self.get("crds")), PATIENCE)


@contextlib.contextmanager
def control_plane(folder):
    etcd = conda_program("etcd", "etcd")
    server, manager = (
        conda_program("kubernetes-server", f"kube-{name}") for name in ("apiserver", "controller-manager")
    )
    cluster, token, port = Cluster(folder), secrets.token_hex(16), free_port()
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "kubeconfig").write_text(yaml.safe_dump(_kubeconfig(port, token)))
    output_of("openssl", "genrsa", "-out", folder / "accounts.key", 2048)

    with contextlib.ExitStack() as stack:

        def start(program, *flags):
            log = stack.enter_context((folder / f"{program.name}.log").open("w"))
            options = {"cwd": folder, "env": cluster.environment, "stdout": log, "stderr": log}
            process = stack.enter_context(subprocess.Popen([program, *flags], **options))
            stack.callback(process.kill)
            return process

        start(
            etcd,
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        api = start(
            server,
            f"--etcd-servers={clients}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certificates",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )
        wait_until(lambda: api.poll() is not None or cluster.attempt("get", "--raw=/readyz").returncode == 0, PATIENCE)
        assert api.poll() is None, (folder / "kube-apiserver.log").read_text()[-3000:]
        controllers = "--controllers=deployment,replicaset,serviceaccount"
        start(manager, "--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false", controllers)
        yield cluster


def own_definitions():
    for name, fields in read_yaml(DATA / "custom_resources.yaml").items():
        group, version, kind = name.split("/")
        plural = kind.lower().replace("canary", "canarie") + "s"
        schema = {"openAPIV3Schema": _schema({"spec": fields})}
        yield {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            },
        }


def _schema(fields):
    if isinstance(fields, dict):
        return {"type": "object", "properties": {name: _schema(field) for name, field in fields.items()}}
    if isinstance(fields, list):
        return {"type": "array", "items": _schema(fields[0])}
    return {"type": fields} | ({"x-kubernetes-preserve-unknown-fields": True} if fields == "object" else {})


def _is_established(definition):
    conditions = definition["status"].get("conditions") or ()
    return any(condition["type"] == "Established" and condition["status"] == "True" for condition in conditions)


def _kubeconfig(port, token):
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {"name": "own", "cluster": {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}}
        ],
        "users": [{"name": "own", "user": {"token": token}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "current-context": "own",
    }
