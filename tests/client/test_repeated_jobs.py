"""Which submissions under one id are the same job. No worker is needed to tell."""

import itertools

import pytest

import batchline
from batchline.broker.fleet.registry import register
from batchline.broker.keys import job_key
from support.models import config_of, i32, tensor

CONFIG = config_of(inputs=[tensor("TEXT", [1], "BYTES"), tensor("N", [1])])
SPELLINGS = [{"TEXT": text, "N": n} for text in (["hi"], [["hi"]]) for n in ([7], [[7]])]


@pytest.fixture
def client(site):
    register(site.broker, [CONFIG], replace=True)
    return site.client


def test_a_flat_list_and_a_column_are_the_same_job(site, client):
    spellings = [*SPELLINGS, {"N": i32([7]), "TEXT": [[b"hi"]]}]
    for n, (first, second) in enumerate(itertools.product(spellings, repeat=2)):
        client.submit("m", first, request_id=str(n))
        client.submit("m", second, request_id=str(n))
        client.submit_many("m", [(str(n), second)])
    assert site.redis.xlen(site.keys("m").intake) == len(spellings) ** 2


def test_they_are_the_same_before_and_after_the_model_is_registered(site):
    for inputs in SPELLINGS:
        site.client.submit("m", inputs, request_id="early")
    register(site.broker, [CONFIG], replace=True)
    for inputs in SPELLINGS:
        site.client.submit("m", inputs, request_id="early")
    assert site.redis.xlen(site.keys("m").intake) == 1


@pytest.mark.parametrize(
    "other", [{"TEXT": ["ho"]}, {"N": [[8]]}, {"TEXT": ["hi"] * 2, "N": [7, 7]}]
)
def test_other_values_are_still_another_job(client, other):
    client.submit("m", SPELLINGS[0], request_id="j")
    with pytest.raises(batchline.InvalidRequest, match="exists with other inputs"):
        client.submit("m", SPELLINGS[0] | other, request_id="j")


def test_a_model_with_many_columns_is_not_tried_in_every_spelling(site):
    names = [f"N{n}" for n in range(40)]
    register(site.broker, [config_of(inputs=[tensor(name, [1]) for name in names])], replace=True)
    site.client.submit("m", dict.fromkeys(names, (1,)), request_id="j")
    site.client.submit("m", dict.fromkeys(names, ((1,),)), request_id="j")
    with pytest.raises(batchline.InvalidRequest, match="exists with other inputs"):
        site.client.submit("m", dict.fromkeys(names, (2,)), request_id="j")


def test_submit_many_judges_a_repeat_by_what_its_buffer_held_at_the_time(client):
    client.submit("m", {"TEXT": [["hi"]], "N": i32([[7]])}, request_id="j")

    def items():
        buffer = i32([[8]])
        yield "j", {"TEXT": [["hi"]], "N": buffer}
        buffer[:] = 7

    with pytest.raises(batchline.InvalidRequest, match="exists with other inputs"):
        client.submit_many("m", items())


def test_the_digest_is_the_one_that_the_first_release_stores(site, client):
    client.submit("m", SPELLINGS[0], request_id="j")
    assert (
        site.redis.hget(site.keys("m").job(job_key("j")), "digest")
        == b"dde5dda25d89ddbccbbb48d0b953dde9"
    )
