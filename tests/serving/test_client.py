import subprocess
import sys
import time

import numpy as np
import pytest

from helpers.serving import gemm, http_reply, scripted
from kernelrank.core.errors import InputError
from kernelrank.serving import Client, EndpointError


def backwards(request, write):
    write(http_reply({"ranked": [{"instance": label, "score": 0} for label in request["candidates"][::-1]]}))


def test_it_is_a_function_from_candidates_to_their_order_and_survives_closed_connections():
    with scripted(backwards) as server, Client(server.url + "/v1/sort", timeout_s=30) as rank:
        for _ in range(3):
            assert rank(gemm(np.int64(64)), iter("abc")) == ["c", "b", "a"]
    assert [request["problem"] for request in server.requests] == [gemm(64)] * 3


def test_the_timeout_bounds_a_reply_that_trickles_in():
    def trickle(request, write):
        for byte in http_reply({"ranked": []}):
            write(bytes([byte]))
            time.sleep(0.05)

    with scripted(trickle) as server, pytest.raises(EndpointError, match=r"within 0\.3 s"):
        Client(server.url, timeout_s=0.3)(gemm())


@pytest.mark.parametrize(
    "reply",
    [
        http_reply(b"<html>", 502),
        http_reply([]),
        http_reply({"ranked": [3]}),
        http_reply({}, 422),
        b"",
        b"SSH-2.0\r\n",
    ],
)
def test_another_kind_of_server_is_an_endpoint_error(reply):
    with scripted(lambda _, write: write(reply)) as server, pytest.raises(EndpointError, match=server.url):
        Client(server.url, timeout_s=30)(gemm())


def test_a_refusal_is_an_input_error_with_its_field():
    reply = http_reply({"error": "m must be whole", "field": "m"}, 422)
    with (
        scripted(lambda _, write: write(reply)) as server,
        pytest.raises(InputError, match="m must be") as refusal,
    ):
        Client(server.url, timeout_s=30)(gemm())
    assert refusal.value.field == "m"


@pytest.mark.parametrize(
    "url", ["localhost:8321", "http://", "http://localhost:port", "ftp://localhost", 8321]
)
def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(InputError, match="http://HOST:PORT"):
        Client(url)


def test_it_needs_no_numpy():
    script = (
        "import sys; sys.modules['numpy'] = None; from kernelrank.serving import Client; "
        "print(*Client(sys.argv[1], timeout_s=30)({'op': 'norm'}, ['a', 'b']))"
    )
    with scripted(backwards) as server:
        assert subprocess.check_output([sys.executable, "-c", script, server.url], text=True) == "b a\n"
