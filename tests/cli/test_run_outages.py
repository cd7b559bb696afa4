"""`batchline run` waits for a Redis that answers reads and refuses writes."""

import socket
from types import SimpleNamespace

import pytest

from batchline.broker.fleet.registry import register
from support import eventually, says
from support.access import documented_rules
from support.bulk import read_lines, run_file, save
from support.models import config_of, model


def producer_url(site):
    """Of a user with only a producer's rules, whose calls give up at once."""
    rules = documented_rules("producer", site.namespace)
    site.redis.execute_command("ACL", "SETUSER", "producer", "on", ">secret", *rules)
    return site.url.replace("//", "//producer:secret@") + "&outage_timeout=0.01"


@pytest.mark.parametrize("refusal", ["MISCONF", "NOREPLICAS", "read only"])
def test_refused_writes_use_up_the_patience_and_fail_no_row(deploy, own_redis, tmp_path, refusal):
    site = deploy(own_redis())
    register(site.broker, [config_of()], replace=True)
    producer = SimpleNamespace(url=producer_url(site))
    with socket.create_server(("127.0.0.1", 0)) as silent_master:
        if refusal == "MISCONF":
            (tmp_path / "dump.rdb").mkdir()
            site.redis.config_set("save", "3600 1")
            site.redis.bgsave()
            eventually(lambda: site.redis.info()["rdb_last_bgsave_status"] == "err")
        elif refusal == "NOREPLICAS":
            site.redis.config_set("min-replicas-to-write", 1)
        else:
            site.redis.replicaof(*silent_master.getsockname())
        try:
            done = run_file(producer, "m", save(tmp_path / "in.txt", "1\n2\n"), "--patience", 0)
        finally:
            site.redis.config_set("save", "")  # A Redis that cannot save refuses to stop.
    assert (done.status, done.lines) == (4, [])
    says(done.said, "stopped after 0 rows", refusal)


def test_the_run_carries_on_once_redis_takes_writes_again(deploy, own_redis, tmp_path):
    site = deploy(own_redis())
    site.write(m=model())
    site.worker().ready()
    url, file, out = producer_url(site), save(tmp_path / "in.txt", "1\n2\n"), tmp_path / "out.jsonl"
    site.redis.config_set("min-replicas-to-write", 1)
    run = site.start("run", "m", file, "-o", out, "--redis", url, forked=True)
    eventually(lambda: "NOREPLICAS" in run.output, "the refusal to be noticed")
    site.redis.config_set("min-replicas-to-write", 0)
    assert (run.wait(), [line.get("Y") for line in read_lines(out)]) == (0, [[2], [4]])
