"""Passwords, the documented ACL rules and TLS, and what names can reach."""

import json
import re
import subprocess
import traceback
import urllib.request
from urllib.parse import quote

import pytest
import trustme

import batchline
from batchline.broker.connection.address import Address, Node
from batchline.broker.connection.client import RedisClient, RedisError
from batchline.broker.connection.embedded import find_server
from support import PATIENCE_S, eventually, lacking, says, traffic
from support.access import documented_rules
from support.commands import call_cli
from support.models import calling, model, native
from support.probe import CRASH, probe
from support.processes import free_port, run_cli
from support.topologies import Cluster, Sentinels

PASSWORD = "s3cret/@:?#&=%+ ,é s3cret"
ENCODED = quote(PASSWORD, safe="")
ONE = {"X": [[1]]}


def fetch(place, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{place}{path}", data, PATIENCE_S) as response:
        return response.read()


def test_the_documented_rules_are_enough_and_no_password_is_shown(servers, deploy_on):
    server = servers.plain()
    site, urls = deploy_on(server), {}
    for role in ("producer", "worker", "coordinator", "gateway"):
        rules = documented_rules(role, site.namespace)
        server.call("ACL", "SETUSER", role, "on", f">{PASSWORD}", *rules)
        urls[role] = f"redis://{role}:{ENCODED}@{server.place}?namespace={site.namespace}"
    policy = {"default_queue_policy": {"max_queue_size": 9}}
    fragile = probe(batchline={"max_attempts": 1}, dynamic_batching=policy)
    tenants = {"tenants": {"a": {"weight": 2, "max_queue_size": 9}}}
    site.write(away=(model(batchline=tenants), native("raise batchline.Retry(0)")))
    repository = site.write(**traffic.MODELS, fragile=fragile, caller=(model(), calling("twice")))
    explicit = ("--model-control-mode=explicit", "--load-model=*")
    ports = ("--http-port=0", "--grpc-port=0", "--metrics-port=0")
    roles = [
        site.start("worker", repository, "--redis", urls["worker"], *explicit),
        site.start("coordinator", f"--redis={urls['coordinator']}"),
        site.start("gateway", *ports, env={"BATCHLINE_REDIS": urls["gateway"]}),
    ]
    *_, gateway = [role.ready() for role in roles]

    with batchline.Client(urls["producer"]) as client:
        traffic.one_of_each(client)
        assert client.submit("unregistered", ONE).cancel()
        assert client.submit("unregistered", {"X": [[1] * 10_000]}).cancel()
        with pytest.raises(batchline.NotFound):
            client.infer("misspelt", ONE)
        with pytest.raises(batchline.ModelError):
            client.infer("fragile", {"X": [[CRASH]]})
        for tenant in ("a", None, "b"):
            *_, last = client.submit_many("away", [(None, ONE)] * 4, tenant=tenant)
        with pytest.raises(batchline.Unavailable, match="max_attempts"):
            last.result(PATIENCE_S)
        with client.stream("count", {"X": [0, 1000]}) as left:
            next(left)

        def has_audited_its_inbox():
            client.infer("double", ONE)  # A client audits once a second, while it has calls.
            return "cmdstat_xinfo|stream" in server.connection.info("commandstats")

        eventually(has_audited_its_inbox)
    http = gateway.listens("http")
    x = {"name": "X", "datatype": "INT32", "shape": [1, 1], "data": [2]}
    assert b"[8]" in fetch(http, "/v2/models/twice/infer", {"inputs": [x]})
    assert b"[8]" in fetch(http, "/v2/models/caller/infer", {"inputs": [x]})
    fetch(http, "/v2/models/twice/jobs", {"id": "j", "inputs": [x]})
    assert b"[8]" in fetch(http, "/v2/models/twice/jobs/j?wait=30")
    assert b"[8]" in fetch(http, "/v2/models/twice/jobs/j/events")
    fetch(http, "/v2/health/ready")
    fetch(http, "/v2/models/stats")
    fetch(http, "/v2/repository/index", {})
    fetch(http, "/v2/repository/models/cached/unload", {})
    fetch(gateway.listens("metrics"), "/metrics")

    shown = call_cli("jobs", "show", "twice", "j", "--redis", urls["worker"], cwd=site.directory)
    says(shown.stdout, "succeeded")

    titles = [" ".join(process.cmdline()) for role in roles for process in role.family()]
    assert server.place in titles[0]
    assert [role.stop() for role in reversed(roles)] == [0, 0, 0]
    assert [(e["username"], e["object"]) for e in server.connection.acl_log()] == []
    assert "s3cret" not in str([titles, [role.output for role in roles]])


@pytest.mark.parametrize("setting", ["requirepass other", "", 'rename-command AUTH ""'])
def test_a_password_that_is_refused_is_not_shown(servers, tmp_path, setting):
    server = servers.plain(setting, password="other" if "other" in setting else None)
    url = f"redis://:{ENCODED}@{server.place}"
    with batchline.Client(url) as client, pytest.raises(batchline.Unavailable) as caught:
        client.infer("m", ONE)
    ended = run_cli("coordinator", cwd=tmp_path, env={"BATCHLINE_REDIS": url})
    assert ended.returncode == 1
    with pytest.raises(RedisError) as raw:  # As a role meets it when it connects again.
        RedisClient(Address.parse(url)).call("PING")
    assert "s3cret" not in "".join(traceback.format_exception(raw.value))
    for text in ("".join(traceback.format_exception(caught.value)), ended.stderr):
        says(text, server.place)
        assert re.search("password|AUTH", text)
        assert "s3cret" not in text


@pytest.mark.parametrize(
    "url",
    [
        "redis://:s3cret/s3cret@host",
        "redis://:123/s3cret@host",
        "redis://user:123?s3cret=s3cret@host",
        "redis://user:123#s3cret@host",
        "redis://:s3cret",
        "redis://user:s3cret",
        "redis://host?password=a&s3cret",
        "redis+sentinel://user:1/s3cret@host/main",
        "redis+sentinel://host/main?sentinel_password=a&s3cret=b",
        "unix://:s3cret/s3cret@/path",
    ],
)
def test_a_password_that_lacks_its_encoding_is_refused_and_not_shown(url):
    with pytest.raises(ValueError, match="percent-encoded") as caught:
        Address.parse(url)
    assert "s3cret" not in str(caught.value)


def test_every_part_of_a_url_is_read():
    address = Address.parse(
        f"rediss+sentinel://me:{ENCODED}@a,[::1]:7/main/3?sentinel_password=p%26&namespace=n"
        "&ssl_check_hostname=false&wait_replicas=2&outage_timeout=1.5"
    )
    assert (address.nodes, address.service) == ((Node("a", 26379), Node("::1", 7)), "main")
    assert [address.options[name] for name in ("username", "password", "db")] == ["me", PASSWORD, 3]
    assert address.sentinel_options == {
        "username": None,
        "password": "p&",
        "ssl_check_hostname": False,
    }
    assert (address.tls, address.durability.replicas, address.outage_timeout_s) == (True, 2, 1.5)
    assert repr(address) == "rediss+sentinel://a,[::1]:7/main/3?namespace=n"
    assert Address.parse("redis://:a@b:c@host").options["password"] == "a@b:c"


@pytest.mark.parametrize(
    ("url", "word"),
    [
        ("redis://a,b", "redis\\+cluster"),
        ("redis://a:0", "looks like"),
        ("redis://a/zero", "looks like"),
        ("redis+sentinel://a", "/name"),
        ("redis+cluster://a/1", "only db 0"),
        ("redis://a?sentinel_password=x", "needs redis\\+sentinel"),
        ("redis+cluster://a?ssl_ca_certs=x", "needs rediss"),
        ("redis://a?wait_replicas=-1", "must be a number"),
        ("redis://a?wait_fsync=maybe", "true or false"),
        ("redis://a?wait_timeout=nan", "seconds"),
        ("redis://a?namespace=a}b", "not allowed"),
    ],
)
def test_a_faulty_url_says_what_is_wrong(url, word):
    with pytest.raises(ValueError, match=word):
        Address.parse(url)


@pytest.fixture
def tls(tmp_path):
    """A server's lines, the options of `Server`, and those of a URL."""
    # With no certificate it exits, and only one that has TLS says that this is why.
    command = [find_server(), "--bind", "127.0.0.1", "--port", "0", "--tls-port", str(free_port())]
    if b"tls-cert-file" not in subprocess.run(command, capture_output=True, cwd=tmp_path).stdout:
        lacking("this Redis was built without TLS")
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "both.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    files = {"ssl_ca_certs": ca, "ssl_certfile": pem, "ssl_keyfile": pem}
    return (
        (f"tls-ca-cert-file {ca}", f"tls-cert-file {pem}", f"tls-key-file {pem}"),
        {"port_name": "tls-port", "ssl": True, **files},
        "".join(f"&{name}={path}" for name, path in files.items()),
    )


@pytest.mark.parametrize("topology", [Sentinels, Cluster])
def test_sentinel_and_cluster_work_with_tls_and_the_documented_rules(
    servers, deploy_on, tls, topology
):
    lines, options, query = tls
    among = "tls-cluster yes" if topology is Cluster else "tls-replication yes"
    fleet = topology(servers, *lines, among, **options)
    fleet.url = f"rediss+{fleet.url.partition('+')[2].replace(':data-secret@', '')}"
    query += f"&username=app&password={ENCODED}"
    if topology is Sentinels:
        asking = ("+sentinel|master", "+sentinel|get-master-addr-by-name")
        fleet.sentinel.call("ACL", "SETUSER", "asker", "on", ">asks", *asking)
        query += "&sentinel_username=asker&sentinel_password=asks"
    site = deploy_on(fleet, query)
    nodes, more = (fleet.nodes, ["+cluster|slots"]) if topology is Cluster else ([fleet.master], [])
    for node in nodes:
        for role in ("producer", "worker", "coordinator", "gateway"):
            rules = documented_rules(role, site.namespace)
            node.call("ACL", "SETUSER", "app", "on", f">{PASSWORD}", *rules, *more)

    site.serve(**{name: traffic.MODELS[name] for name in ("double", "twice")})
    traffic.pipeline(site.client, 1)
    job = site.client.submit("twice", {"X": [list(range(300_000))]})
    assert job.result()["Y"][0, -1] == 4 * 299_999
    assert [entry for node in nodes for entry in node.connection.acl_log()] == []


def test_all_roles_speak_tls_and_check_the_certificate(servers, deploy_on, tls):
    lines, options, query = tls
    server = servers.plain(*lines, **options)
    server.url = f"rediss://{server.place}"
    site = deploy_on(server, query)
    site.serve(**{name: traffic.MODELS[name] for name in ("double", "twice")})
    traffic.pipeline(site.client, 1)
    wide = [list(range(300_000))]  # Many TLS records.
    assert site.client.infer("double", {"X": wide})["Y"][0, -1] == 599_998
    with batchline.Client(server.url) as client, pytest.raises(batchline.Unavailable) as caught:
        client.infer("double", ONE)
    says(caught, "CERTIFICATE_VERIFY_FAILED")


HOSTILE = ["a}:x", "{other}", "a:b", "a b", "a\r\nb", "../a", "*", "", "a" * 129, "é", "\0"]


def test_names_and_ids_reach_no_key_outside_their_place(servers, deploy_on):
    server = servers.plain()
    site = deploy_on(server)
    client = site.client
    for name in HOSTILE:
        for call in (
            lambda name: client.infer(name, ONE),
            lambda name: client.submit(name, ONE),
            lambda name: client.job(name, "id"),
            lambda name: client.submit("m", ONE, reply_to=name),
            lambda name: client.consume("m", name, group="g"),
            lambda name: client.consume("m", "out", group=name),
            lambda name: client.delete_group("m", "out", name),
        ):
            with pytest.raises(batchline.InvalidRequest):
                call(name)
    assert server.connection.dbsize() == 0

    site.write(m=model(max_batch_size=1, sequence_batching=traffic.SLOTS))
    site.worker().ready()
    for name in filter(None, HOSTILE):
        job = client.submit("m", ONE, request_id=name, sequence_id=name, sequence_start=True)
        assert job.result().id == name
    plain = re.compile(rf"\{{{site.namespace}(:m:0)?\}}(:[a-z0-9-]+)+")
    assert [k for k in server.connection.keys("*") if not plain.fullmatch(k.decode())] == []
