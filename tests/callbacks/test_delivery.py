"""A deliverer against a real Redis and real receivers, with callbacks queued as scripts do."""

import asyncio
import contextlib
import json
import socket
import ssl
import time

import pytest
import trustme
from standardwebhooks import WebhookVerificationError

from batchline.broker import lua
from batchline.broker.callbacks import claims, undelivered
from batchline.broker.callbacks.claims import CallbackClaims, Settlement
from batchline.broker.connection.address import Address
from batchline.broker.connection.async_client import AsyncRedisClient
from batchline.broker.fleet.registry import register, unregister
from batchline.broker.queue.recovery import expire_jobs, expire_unregistered
from batchline.core.callback_urls import AllowedHosts
from batchline.core.errors import InvalidRequest
from batchline.monitoring.scraper import Scraper
from batchline.workers.callbacks import deliverer, posting, retries, service
from batchline.workers.callbacks.service import CallbackSettings, serving_callbacks
from batchline.workers.callbacks.signing import Signer
from support import eventually, says
from support.models import config_of
from support.receivers import Receiver, new_secret

SECRET = new_secret()
LIBRARIES = lua._TEXTS["lib/shared"] + lua._TEXTS["lib/callbacks"]
QUEUE = f"""{LIBRARIES}
for n = ARGV[2], ARGV[3] - 1 do
  local url = string.gsub(ARGV[1], '#', n)
  queue_callback(url, 'job.succeeded', {{id = 'job-' .. n, tenant = ARGV[4]}})
end"""


class Callbacks:
    """One model's callbacks, and whoever delivers them."""

    def __init__(self, site, stack):
        self.site, self._stack = site, stack
        self.secret_file = site.directory / "secret"
        self.secret_file.write_text(SECRET)
        register(site.broker, [config_of()], replace=True)

    def receiver(self, *arguments, **options):
        return self._stack.enter_context(Receiver(*arguments, **options))

    def queue(self, url, count=1, *tenant):
        """A `#` in the URL becomes each one's number."""
        for start in range(0, count, 1000):
            span = start, min(count, start + 1000)
            self.site.redis.eval(QUEUE, 1, self.site.keys("m").load, url, *span, *tenant)

    def delivering(self, *hosts):
        settings = CallbackSettings(AllowedHosts(hosts or ["127.0.0.1"]), Signer(self.secret_file))
        return serving_callbacks(self.site.broker, settings)

    def deliver(self, *hosts):
        self._stack.enter_context(self.delivering(*hosts))

    def ask(self, action):
        async def main():
            broker = AsyncRedisClient(Address.parse(self.site.url))
            try:
                return await action(broker)
            finally:
                await broker.close()

        return asyncio.run(main())

    def page(self, **options):
        return self.ask(lambda broker: undelivered.list_undelivered(broker, "m", **options))

    def resend(self, *ids, **options):
        return self.ask(lambda broker: undelivered.resend_callbacks(broker, "m", ids, **options))

    def error(self):
        return eventually(lambda: self.page()[0][0].error, "an attempt to fail")

    def stored(self):
        return self.site.redis.keys(f"{{{self.site.namespace}:m:0}}:callback*")


@pytest.fixture
def hooks(site, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_DELAY_S", 0.02)
    monkeypatch.setattr(deliverer, "_LONGEST_PAUSE_S", 0.05)
    with contextlib.ExitStack() as stack:
        yield Callbacks(site, stack)


def answering(*statuses):
    """The last one is repeated."""
    rest = list(statuses)
    return lambda *_: rest.pop(0) if len(rest) > 1 else rest[0]


def test_a_callback_is_signed_and_keeps_its_id_and_body_until_it_is_taken(hooks):
    receiver = hooks.receiver(answering(500, 404, 200))
    hooks.queue(f"{receiver.url}/hook?key=a%20b")
    hooks.deliver()
    eventually(lambda: not hooks.stored(), "nothing to be left")
    first, *others = receiver.posts
    assert [(each.id, each.body) for each in others] == [(first.id, first.body)] * 2
    assert first.path == "/hook?key=a%20b"
    event = others[-1].verified(SECRET)
    assert (event["type"], event["data"]) == ("job.succeeded", {"model": "m", "id": "job-0"})
    with pytest.raises(WebhookVerificationError):
        first.verified(new_secret())
    says(
        Scraper(hooks.site.broker).scrape(),
        'batchline_callback_attempts_total{model="m",outcome="delivered"} 1\n',
        'batchline_callback_attempts_total{model="m",outcome="failed"} 2\n',
    )


def test_several_deliverers_send_each_callback_once(hooks):
    receiver = hooks.receiver()
    for _ in range(3):
        hooks.deliver()
    hooks.queue(f"{receiver.url}/#", 200)
    eventually(lambda: not hooks.stored(), "nothing to be left")
    assert sorted(each.path for each in receiver.posts) == sorted(f"/{n}" for n in range(200))
    assert len({each.id for each in receiver.posts}) == 200


def test_what_a_dead_deliverer_held_goes_to_another_and_its_late_failure_changes_nothing(hooks):
    hooks.queue("http://127.0.0.1/")

    async def story(broker):
        mine = CallbackClaims(broker, "m")
        [first] = await mine.claim(10, {}, lease_s=0)
        [second] = await mine.claim(10, {}, lease_s=3600)
        await mine.settle([Settlement(first.id, first.attempt, "late", -1)])
        assert (second.id, second.attempt) == (first.id, 2)
        assert await mine.claim(10, {}, lease_s=0) == []

    hooks.ask(story)
    assert [(each.status, each.error) for each in hooks.page()[0]] == [("waiting", None)]


def test_secrets_rotate_without_a_restart(hooks):
    receiver, new = hooks.receiver(), new_secret()
    hooks.deliver()

    def next_with(signatures):
        before = len(receiver.posts)
        hooks.queue(receiver.url)
        latest = receiver.wait(before + 1)[-1]
        return len(latest.headers["webhook-signature"].split()) == signatures and latest

    hooks.secret_file.write_text(f"{new}\n{SECRET}\n")
    both = eventually(lambda: next_with(2))
    assert both.verified(SECRET) == both.verified(new)
    hooks.secret_file.write_text(new)
    last = eventually(lambda: next_with(1))
    assert last.verified(new)
    with pytest.raises(WebhookVerificationError):
        last.verified(SECRET)


def test_nothing_goes_to_a_host_that_is_not_listed_until_it_is(hooks):
    listed, other = hooks.receiver(), hooks.receiver()
    hooks.queue(other.url)
    with hooks.delivering(listed.place):
        says(hooks.error(), other.place, "--callback-host")
    assert other.posts == []
    hooks.deliver(other.place)
    other.wait()


def test_neither_a_redirect_nor_a_proxy_of_the_environment_is_followed(hooks, monkeypatch):
    elsewhere = hooks.receiver()
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, elsewhere.url)
    monkeypatch.setenv("no_proxy", "")
    redirect = f"HTTP/1.1 307 Moved\r\nLocation: {elsewhere.url}\r\n\r\n".encode()
    hooks.queue(hooks.receiver(lambda _, connection: connection.sendall(redirect)).url)
    hooks.deliver()
    says(hooks.error(), "307", "redirects are not followed")
    assert elsewhere.posts == []


def drip(_, connection):
    connection.sendall(b"HTTP/1.1 200 OK\r\nX: ")
    while True:
        connection.sendall(b"x")
        time.sleep(0.02)


def flood(opening):
    def answer(_, connection):
        connection.sendall(opening)
        while True:
            connection.sendall(b"x" * 4096)

    return answer


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (drip, "no answer within"),
        (flood(b"HTTP/1.1 200 OK\r\nX: "), "headers are over 16384 bytes"),
        (flood(b"\x1b[2J"), "not HTTP"),
        (flood(b"HTTP/1.1 2000 OK\r\n"), "not HTTP"),
        (flood(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 2000 OK\r\n"), "not HTTP"),
        (flood(b"HTTP/1.1 410\r\nA b\r\n"), "answered 410"),
        (lambda *_: None, "hung up"),
    ],
)
def test_an_attempt_is_bounded_in_time_and_bytes(hooks, monkeypatch, answer, error):
    if answer is drip:
        monkeypatch.setattr(posting, "ATTEMPT_TIMEOUT_S", 0.3)
    hooks.queue(hooks.receiver(answer).url)
    hooks.deliver()
    says(hooks.error(), error)


def test_an_interim_answer_is_passed_over_and_an_endless_body_is_not_read(hooks):
    receiver = hooks.receiver(flood(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n\r\n"))
    hooks.queue(receiver.url)
    hooks.deliver()
    eventually(lambda: not hooks.stored(), "nothing to be left")
    assert len(receiver.posts) == 1


@pytest.mark.parametrize("head", [b"\nA: b\n\n", b"\r\n" + b"Content-Length: 0\r\n" * 2 + b"\r\n"])
@pytest.mark.parametrize("reason", [b" OK", b" ", b""])
def test_a_success_counts_though_its_headers_are_faulty(hooks, reason, head):
    receiver = hooks.receiver(flood(b"HTTP/1.1 200" + reason + head))
    hooks.queue(receiver.url)
    hooks.deliver()
    eventually(lambda: not hooks.stored(), "nothing to be left")
    assert len(receiver.posts) == 1


def test_a_receivers_certificate_is_checked(hooks, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    receiver = hooks.receiver(tls=context)
    hooks.queue(receiver.url)
    with hooks.delivering():
        says(hooks.error(), "TLS failed", "certificate")
    assert receiver.posts == []
    authority.cert_pem.write_to_path(hooks.site.directory / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(hooks.site.directory / "ca.pem"))
    hooks.deliver()
    assert receiver.wait()[0].verified(SECRET)


def test_receivers_that_hang_hold_only_their_own_share_of_the_attempts(hooks, monkeypatch):
    monkeypatch.setattr(posting, "ATTEMPT_TIMEOUT_S", 3600)

    def hang(each, _):
        return 204 if each.path == "/well" else shared.closing.wait() and 204

    shared, many = hooks.receiver(hang), hooks.receiver(hang)
    hooks.queue(f"{shared.url}/stuck?job=#", 2000)
    hooks.queue(f"{many.url}/jobs/#", 2000)
    with hooks.delivering():
        shared.wait(claims.ENDPOINT_LIMIT), many.wait(claims.HOST_LIMIT)
        hooks.queue(f"{shared.url}/well", 50)
        shared.wait(claims.ENDPOINT_LIMIT + 50)
        assert sum(each.path != "/well" for each in shared.posts) == claims.ENDPOINT_LIMIT
        assert len(many.posts) == claims.HOST_LIMIT
        hooks.site.redis.delete(*hooks.stored())
        shared.closing.set()


def test_passing_over_a_busy_receiver_costs_the_same_however_much_waits(deploy, own_redis):
    hooks = Callbacks(deploy(own_redis()), None)

    def commands_to_claim():
        async def claim(broker):
            return await CallbackClaims(broker, "m").claim(100, busy, lease_s=3600)

        hooks.queue("http://127.0.0.1:2/")
        hooks.site.redis.config_resetstat()
        assert [each.url for each in hooks.ask(claim)] == ["http://127.0.0.1:2/"]
        counts = hooks.site.redis.info("commandstats")
        return sum(about["calls"] for name, about in counts.items() if name.startswith("cmdstat_z"))

    hooks.queue("http://127.0.0.1:1/#", 100)
    taken = hooks.ask(lambda broker: CallbackClaims(broker, "m").claim(100, {}, lease_s=3600))
    busy = {taken[0].receivers[0]: len(taken)}
    few = commands_to_claim()
    hooks.queue("http://127.0.0.1:1/more/#", 10_000)
    assert commands_to_claim() == few


def test_one_that_is_given_up_is_listed_counted_and_sent_again_under_its_id(hooks):
    receiver = hooks.receiver(answering(410, 204))
    hooks.queue(f"{receiver.url}/hook?secret=s3cret", 1, "acme")
    hooks.deliver()
    [failed] = eventually(lambda: hooks.page(status="failed")[0])
    assert (failed.url, failed.attempts) == (f"{receiver.url}/hook", 1)
    assert failed.error == "the receiver answered 410"
    assert failed.data == json.loads(receiver.posts[0].body)["data"]
    says(
        Scraper(hooks.site.broker).scrape(),
        'batchline_undelivered_callbacks{model="m",status="failed"} 1\n',
        'batchline_callbacks_given_up_total{model="m"} 1\n',
    )
    assert all(hooks.site.redis.ttl(key) > 6 * 86400 for key in hooks.stored())
    assert hooks.page(tenant="other")[0] == hooks.resend(failed.id, "x", tenant="other") == []
    assert hooks.resend(failed.id, tenant="acme") == [failed.id]
    assert [each.id for each in receiver.wait(2)] == [failed.id] * 2
    eventually(lambda: not hooks.stored(), "nothing to be left")


def test_attempts_end_when_their_time_is_up(hooks):
    hooks.queue(hooks.receiver(answering(503)).url)
    [record] = [key for key in hooks.stored() if b":callback:" in key]
    hooks.site.redis.hset(record, "until", 0)
    hooks.deliver()
    assert eventually(lambda: hooks.page(status="failed")[0])[0].attempts == 1


def test_a_listing_pages_through_every_one_and_each_key_expires(hooks):
    hooks.queue("http://127.0.0.1/", 25)
    seen, cursor = [], ""
    while cursor is not None:
        page, cursor = hooks.page(cursor=cursor, limit=10)
        seen += [each.data["id"] for each in page]
    assert sorted(seen) == sorted(f"job-{n}" for n in range(25))
    assert all(hooks.site.redis.ttl(key) > 0 for key in hooks.stored())
    for options in ({"cursor": "+"}, {"status": "lost"}, {"limit": 0}):
        with pytest.raises(InvalidRequest):
            hooks.page(**options)


def test_the_indexes_forget_a_callback_that_has_expired(hooks):
    hooks.queue("http://127.0.0.1/")
    [record] = [key for key in hooks.stored() if b":callback:" in key]
    [waiting] = [key for key in hooks.stored() if key.endswith(b":waiting")]
    hooks.site.redis.delete(record, waiting)
    hooks.site.redis.zadd(waiting, {f"msg_{10**12}{'0' * 16}": 0})
    assert hooks.ask(lambda broker: CallbackClaims(broker, "m").claim(1, {}, 1)) == []
    expire_jobs(hooks.site.broker, [config_of()])
    assert hooks.stored() == []


def test_a_week_old_callback_leaves_nothing_even_if_no_role_delivers(hooks):
    week_ago = "local function now_us() return (redis.call('TIME')[1] - 7 * 24 * 3600) * 1e6 end\n"
    script = QUEUE.replace("local CALLBACKS =", week_ago + "local CALLBACKS =")
    hooks.site.redis.eval(script, 1, hooks.site.keys("m").load, "http://127.0.0.1/#", 0, 300)
    assert hooks.stored()
    eventually(lambda: expire_jobs(hooks.site.broker, [config_of()]) or not hooks.stored())


def test_beyond_their_limit_the_given_up_callbacks_go_first_and_then_the_oldest(deploy, own_redis):
    with contextlib.ExitStack() as stack:
        hooks = Callbacks(deploy(own_redis()), stack)
        site = hooks.site
        hooks.queue("http://127.0.0.1/old", 1300)
        ids = [each.id for each in hooks.page(limit=500)[0]]
        hooks.queue("http://127.0.0.1/new")
        claimed = hooks.ask(lambda broker: CallbackClaims(broker, "m").claim(100, {}, 60))
        [given_up] = [each for each in claimed if each.url.endswith("new")]
        settlement = Settlement(given_up.id, given_up.attempt, "410")
        hooks.ask(lambda broker: CallbackClaims(broker, "m").settle([settlement]))
        site.redis.config_set("maxmemory", 1000 * 8192)

        def count():
            expire_jobs(site.broker, [config_of()])
            return undelivered.count_undelivered(site.broker, "m")

        eventually(lambda: count() == {"waiting": 1000, "failed": 0})
        assert hooks.page(limit=1)[0][0].id == ids[300]
        assert len([key for key in hooks.stored() if b":callback:" in key]) == 1000
        assert site.redis.hget(site.keys("m").statistics, "all:callbacks_given_up") == b"301"


def test_callbacks_outlast_their_model_and_their_deliverer(hooks):
    with socket.socket() as deaf:  # It has the port, and does not listen.
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        hooks.queue(f"http://127.0.0.1:{port}")
        with hooks.delivering():
            says(hooks.error(), "Connection refused")
        unregister(hooks.site.broker, ["m"])
        hooks.site.redis.delete(hooks.site.broker.registry_keys.just_unloaded("m"))
        expire_unregistered(hooks.site.broker)
    receiver = hooks.receiver(port=port)
    hooks.deliver()
    receiver.wait()


def test_a_full_redis_still_delivers(deploy, own_redis):
    with contextlib.ExitStack() as stack:
        hooks = Callbacks(deploy(own_redis()), stack)
        hooks.queue(hooks.receiver().url, 3)
        hooks.site.redis.config_set("maxmemory", 1)
        hooks.deliver()
        eventually(lambda: not hooks.stored(), "nothing to be left")


def test_what_redis_keeps_refusing_is_logged_once(deploy, own_redis, monkeypatch, caplog):
    monkeypatch.setattr(deliverer, "_SURVEY_S", 0.01)
    monkeypatch.setattr(service, "_SEARCH_S", 0.01)
    site = deploy(own_redis())
    site.redis.execute_command("ACL", "SETUSER", "default", "-smembers")

    def warnings():
        return [
            record.getMessage() for record in caplog.records if "smembers" in record.getMessage()
        ]

    with contextlib.ExitStack() as stack:
        Callbacks(site, stack).deliver()
        eventually(lambda: len(warnings()) >= 2, "both warnings")
        site.redis.acl_log_reset()
        eventually(lambda: sum(e["count"] for e in site.redis.acl_log()) > 10, "more refusals")
    endings, models = sorted(warnings())
    says(endings, "cannot find endings")
    says(models, "cannot list the models")


def test_nothing_is_claimed_while_all_that_is_left_was_given_up(hooks):
    def begin_attempts(broker):
        outlet = deliverer._Outlet("m", Counted(broker, "m"), None)
        return outlet._begin_attempts()

    class Counted(CallbackClaims):
        calls = 0

        async def claim(self, *arguments):
            Counted.calls += 1
            return await super().claim(*arguments)

    hooks.queue("http://127.0.0.1/never-sent")
    [taken] = hooks.ask(lambda broker: CallbackClaims(broker, "m").claim(1, {}, 60))
    assert (hooks.ask(begin_attempts), Counted.calls) == (False, 1)  # Its claim may yet lapse.
    given_up = Settlement(taken.id, taken.attempt, "gone")
    hooks.ask(lambda broker: CallbackClaims(broker, "m").settle([given_up]))
    assert (hooks.ask(begin_attempts), Counted.calls) == (False, 1)
