"""The HTTP routes of jobs on Redis Cluster, and when a call is cut short."""

import re

from support import ROOT, eventually
from support.gateway import Http
from support.payloads import away, large, objects_in, store_flags
from support.probe import RAISE, probe
from support.proxy import Proxy
from support.topologies import Cluster

M = "/v2/models/m"


def test_they_work_on_a_cluster_with_a_gateways_rules_and_a_store(servers, deploy_on, tmp_path):
    cluster, store = Cluster(servers), tmp_path / "store"
    site = deploy_on(cluster)
    page = (ROOT / "docs/redis.md").read_text().replace("\\|", "|")
    rows = re.findall(r"^\| (?:every role|gateway) \| `(.*)` \|$", page, re.MULTILINE)
    rules = " ".join(rows).replace("batchline", site.namespace).split()
    for node in cluster.nodes:
        node.call("ACL", "SETUSER", "gateway", "on", ">secret", *rules, "+cluster|slots")
    store.mkdir()
    site.serve(*store_flags(store), m=probe())
    url = f"{site.url}&username=gateway&password=secret"
    http = Http(site.start("gateway", "--redis", url, forked=True).ready())

    good, bad = large()[0].tolist(), large(RAISE)[0].tolist()
    body = {"jobs": [{"id": "good", "X": good}, {"id": "bad", "X": bad}], "job_set": "s"}
    assert http.post(f"{M}/submit_many?tenant=acme", body).json["stored"] == 2
    results = {e["data"].get("id"): e["data"] for e in http.get(f"{M}/job_sets/s/events").events}
    assert results["good"] == http.get(f"{M}/jobs/good").json
    assert results["good"]["Y"] == [2 * x for x in good]
    assert objects_in(store)
    assert http.get(f"{M}/jobs/bad/details").json["inputs"][0]["data"] == bad
    assert http.post(f"{M}/job_sets/s/retry").json["changed"] == 1
    assert http.get(f"{M}/job_sets/s?wait=30").json["failed"] == 1
    [listed] = http.get(f"{M}/jobs?status=failed&tenant=acme").json["jobs"]
    assert (listed["id"], listed["attempts"]) == ("bad", 2)
    assert http.post(f"{M}/jobs/bad/delete").json["deleted"]
    assert http.post(f"{M}/job_sets/s/cancel").json["total"] == 1
    assert http.get(f"{M}/callbacks").json["callbacks"] == []
    assert http.get("/v2/models/absent/jobs").status == 404
    assert [entry for node in cluster.nodes for entry in node.connection.acl_log()] == []


def test_a_call_that_loses_redis_says_which_jobs_are_in_doubt(servers, deploy_on):
    server = servers.plain()
    site = deploy_on(server)
    site.serve(m=probe())
    with Proxy(int(server.place.rpartition(":")[2])) as proxy:
        url = f"{proxy.url}?namespace={site.namespace}&outage_timeout=0.5"
        http = Http(site.start("gateway", "--redis", url, forked=True).ready())
        proxy.on_drop = server.kill
        proxy.drop_reply_to("second-part")
        parts = ["first-part"] * 256 + ["second-part"] * 256 + ["third-part"] * 88
        jobs = [{"id": f"{part}-{n}", "X": n} for n, part in enumerate(parts)]
        reply = http.post(f"{M}/submit_many", {"jobs": jobs})
    assert (reply.status, reply.json["code"], reply.json["stored"]) == (503, "UNAVAILABLE", 256)
    stored = [job["stored"] for job in reply.json["jobs"]]
    assert stored == [True] * 256 + [None] * 256 + [False] * 88


def test_a_set_stays_open_for_a_caller_that_meets_an_outage_or_hangs_up(site, tmp_path):
    (store := tmp_path / "store").mkdir()
    site.serve(*store_flags(store), m=probe())
    url = f"{site.url}&outage_timeout=0.1"
    hasty, patient = site.start("gateway", "--redis", url, forked=True), site.gateway()
    hasty, patient = Http(hasty.ready()), Http(patient.ready())

    def body(name):
        return {"job_set": name, "jobs": [{"id": name, "X": large()[0].tolist()}]}

    def holders(name):
        keys = site.redis.keys(f"{{{site.namespace}*:set:{name}:holds")
        return {holder for key in keys for holder in site.redis.zrange(key, 0, -1)}

    for name in ("outage", "left"):
        first = {"job_set": name, "jobs": [{"id": f"{name}-first", "X": 1}]}
        assert patient.post(f"{M}/submit_many", first).status == 202
        assert patient.get(f"{M}/job_sets/{name}?wait=30").json["ended"]
    with away(store):
        assert hasty.post(f"{M}/submit_many", body("outage")).status == 503
        with patient.begin("POST", f"{M}/submit_many?hold=600", body("left")):
            eventually(lambda: site.redis.zcard(site.keys("m").objects) == 2, "the second write")
            assert holders("left")
        eventually(lambda: holders("left") <= {b"http"}, "the call to end")
        ended = [hasty.get(f"{M}/job_sets/{name}").json["ended"] for name in ("outage", "left")]
        assert ended == [False, False]
    assert patient.post(f"{M}/submit_many", body("outage")).status == 202
    assert patient.get(f"{M}/job_sets/outage?wait=30").json["ended"]
