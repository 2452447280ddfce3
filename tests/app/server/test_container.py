"""The Dockerfile and the manifest agree with the product. No image is built here."""

import pkgutil
import re
import textwrap
import tomllib
from pathlib import Path

from taillens.base.config import Role, load_config, read_tokens
from taillens.server.auth import AccessPolicy
from taillens.server.permissions import Permissions

ROOT = Path(__file__).parents[3]


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_the_manifest_s_settings_tokens_ports_and_probes_are_the_server_s(tmp_path, monkeypatch):
    manifest, settings = read("deploy/kubernetes.yaml"), tmp_path / "taillens.toml"
    settings.write_text(textwrap.dedent(manifest.partition("taillens.toml: |\n")[2].partition("---")[0]))
    server = load_config(settings).server
    for variable in re.findall(r"name: (TAILLENS_\w+)", manifest):
        monkeypatch.setenv(variable, f"a-token-in-{variable}")
    assert set(tokens := read_tokens(server)) == set(Role)
    assert AccessPolicy(server, tokens).knows_host(re.search(r"Engines send to (\S+),", manifest)[1])
    ports = set(map(int, re.findall(r"containerPort: (\d+)", manifest)))
    assert ports == {server.port, server.otlp_grpc_port, server.otlp_http_port}
    probes = re.findall(r"httpGet: \{path: (\S+),", manifest)
    assert [Permissions([]).allows(None, "GET", path) for path in probes] == [True] * 3


def test_the_image_is_given_every_package_and_compiles_with_a_function_that_exists():
    packages = tomllib.loads(read("pyproject.toml"))["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert set(re.findall(r"^!(.+)", read(".dockerignore"), re.M)) == {
        *packages,
        "pyproject.toml",
        "README.md",
    }
    module, name = re.search(r"from (\S+) import (\w+)", read("Dockerfile")).groups()
    assert callable(pkgutil.resolve_name(f"{module}:{name}"))
