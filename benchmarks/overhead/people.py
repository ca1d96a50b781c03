"""A relayed request's CPU with the issuer's JWT, beside a key's: `python -m benchmarks.overhead.people`."""

import argparse
import copy
import statistics
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import uvloop
from cryptography.hazmat.primitives.asymmetric import rsa

from benchmarks.overhead import scenarios, targets
from benchmarks.overhead.load import Load, drive
from gateway.config import IdentitySettings
from gateway.identity.issuer import Issuer
from tests.support.issuer import ScriptedIssuer

GROUPS = [str(uuid.UUID(int=number)) for number in range(10)]
ROLES = {
    "staff": {"groups": ["*"], "models": ["mock"], "requests_per_minute": 10**7, "tokens_per_day": 10**12},
    "finance": {"groups": GROUPS[:1], "approver": ["refund*"]},
}
"""With the limits that the key has."""


def holding(gateway, name, **headers):
    """The same process, as another client sees it."""
    client = copy.copy(gateway)
    client.name = name
    client.headers = gateway.headers | headers
    return client


async def compare(gateway, token, rounds):
    clients = [
        holding(gateway, "a key"),
        holding(gateway, "a key and X-User-Id", **{"x-user-id": "alice"}),
        holding(gateway, "a JWT", authorization=f"Bearer {token}"),
    ]
    results = scenarios.Results()
    for client in clients:
        await drive(client, Load(seconds=0.5))
    for _ in range(rounds):
        await scenarios.side_by_side([("request", each, Load(seconds=0.15)) for each in clients], results)
    with_key = results.of("request", "a key", "cpu_us")
    for client in clients:
        costs = results.of("request", client.name, "cpu_us")
        if not (costs and with_key):
            raise SystemExit(f"A reply was wrong: {dict(results)}")
        ratios = sorted(ours / theirs for ours, theirs in zip(costs, with_key, strict=True))
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"With {client.name}: {statistics.median(costs):.0f} µs, a ratio of {spread}")


async def verify(settings, token, times=500):
    issuer = Issuer(IdentitySettings(**settings))
    await issuer.claims_in(token)
    began = time.process_time()
    for _ in range(times):
        await issuer.claims_in(token)
    cost = (time.process_time() - began) / times * 1e6
    print(f"Verifying the token ({len(token)} characters), which each process does once: {cost:.0f} µs")
    await issuer.close()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead.people", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        issuer = ScriptedIssuer()
        stack.callback(issuer.close)
        issuer.rotate(rsa.generate_private_key(65537, 2048), "RS256")
        token = issuer.token("alice", GROUPS, seconds=3600)
        mock = targets.upstream(folder)
        stack.callback(mock.stop)
        gateway = targets.toolway(folder, mock, identity=issuer.settings, roles=ROLES)
        stack.callback(gateway.stop)
        uvloop.run(compare(gateway, token, options.rounds))
        uvloop.run(verify(issuer.settings, token))


main()
