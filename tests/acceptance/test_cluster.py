"""The manual's TLS recipe, word for word but on loopback, and a scheduler that goes away."""

import datetime
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

MANUAL = Path(__file__).parents[2] / "docs" / "clusters.md"


def write_certificates(folder):
    """One self-signed certificate serves as the authority and as every party's own."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=cluster"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    for party in ("ca", "scheduler", "worker", "client"):
        (folder / f"{party}.pem").write_bytes(certificate)
        (folder / f"{party}.key").write_bytes(secret)


def family_of(process):
    return [process, *process.children(recursive=True)]


def kill(process):
    for member in family_of(process) if process.is_running() else ():
        member.kill()
    process.wait()


@pytest.fixture
def cluster(tmp_path):
    """The scheduler, the worker, what starts any other command, and the manual's fit."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    recipe = MANUAL.read_text().partition("### TLS")[2]
    recipe = re.sub(r"10\.0\.0\.\d", "127.0.0.1", recipe)
    recipe = recipe.replace("8786", str(port)).replace("/secure", str(tmp_path))
    settings, commands = re.findall(r"```\w+\n(.*?)```", recipe, re.DOTALL)[:2]
    write_certificates(tmp_path)
    (tmp_path / "distributed.yaml").write_text(settings)
    environment = os.environ | {"DASK_CONFIG": str(tmp_path / "distributed.yaml")}
    with ExitStack() as stack:

        def start(line, **options):
            program, *arguments = line.split()
            command = [Path(sys.executable).with_name(program), *arguments]
            process = psutil.Popen(command, cwd=tmp_path, env=environment, text=True, **options)
            stack.callback(kill, process)
            return process

        scheduler, worker, fit = commands.splitlines()
        servers = start(scheduler), start(worker)
        small = "--people 2000 --years 5 --registers 3 --classes 1 --no-covariates"
        assert start(f"popest register simulate {small} --format parquet --out .").wait() == 0
        yield *servers, start, f"{fit} --select none --json"


def test_the_tls_recipe_fits_and_serves_no_page(cluster):
    scheduler, worker, start, fit = cluster
    printed, _ = start(f"{fit} --interval wald", stdout=subprocess.PIPE).communicate(timeout=300)
    assert json.loads(printed)["converged"]
    members = [*family_of(scheduler), *family_of(worker)]
    listening = {each.laddr for one in members for each in one.net_connections() if each.status == "LISTEN"}
    assert {address.ip for address in listening} == {"127.0.0.1"}
    statuses = set()
    for address in listening:
        for page in ("/health", "/metrics", "/json/counts.json", "/info/main/logs.html"):
            connection = http.client.HTTPConnection(*address, timeout=10)
            try:
                connection.request("GET", page)
                statuses.add(connection.getresponse().status)
            except (OSError, http.client.HTTPException):
                pass  # A port that speaks only TLS.
            finally:
                connection.close()
    assert statuses == {404}


def test_a_scheduler_that_goes_away_gets_a_message(cluster):
    scheduler, worker, start, fit = cluster
    running = start(f"{fit} --interval bootstrap --replicates 1000000", stderr=subprocess.PIPE)
    deadline = time.monotonic() + 300
    while not any("jaxlib" in region.path for one in family_of(worker) for region in one.memory_maps()):
        assert time.monotonic() < deadline and running.poll() is None
        time.sleep(0.5)
    kill(scheduler)
    _, message = running.communicate(timeout=300)
    assert running.returncode == 2 and "Lost the Dask cluster" in message and "Traceback" not in message
