"""Short runs of the benchmarks that check for right answers as they go. No figure of speed is asserted here."""

import re
import subprocess
import sys

import pytest

from tests.support import needs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(module, *arguments):
    ended = subprocess.run([sys.executable, "-m", module, *arguments], cwd=needs.ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def test_a_short_soak_finds_nothing_lost_doubled_or_misdelivered():
    needs.program("redis-server")

    report = run("benchmarks.soak", "--seconds", "60")

    assert "\n0 problems" in report
    for fault in ("SIGKILL to Redis", "SIGKILL to a replica", "a replica paused", "Redis down", "Redis full"):
        assert fault in report


def test_every_reply_of_the_overhead_benchmark_is_right():
    needs.program("redis-server")
    needs.program("nginx", "/usr/sbin/nginx")

    report = run("benchmarks.overhead", "--rounds", "1", "--scale", "0.2", "--peers", "nginx", "bare")

    assert "| Toolway |" in report
    assert "| nginx |" in report


def test_a_relay_makes_two_round_trips_to_redis_and_runs_none_of_the_loop():
    needs.program("redis-server")

    report = run("benchmarks.overhead.counts", "--work", "relay", "--list")

    assert round(float(re.search(r"\| relay \|.*\| ([\d.]+) \|", report)[1])) == 2
    assert "gateway.relay.relay:relay" in report
    assert not re.search(r"gateway\.(turn\.|runs\.(run|log|loop|responder|standard):)", report)


def test_most_of_what_a_provider_is_sent_repeats_a_recent_beginning():
    assert "| 500 tools, `summarize` |" in run("benchmarks.prompt_cache")  # it fails under its target


def test_search_finds_the_right_tool_among_eight_for_96_percent_of_public_questions():
    report = run("benchmarks.tool_search", needs.shared("data/tool-search"))

    assert float(re.search(r"first 8 of 587 tools: ([\d.]+)%", report)[1]) >= 96


def test_code_sends_at_most_a_twentieth_of_the_tokens_of_one_call_a_step():
    assert "| Code, in monty | 2 |" in run("benchmarks.code_calls")


def test_erased_users_are_in_no_file():
    assert "| 0 of 20 |" in run("benchmarks.erasure", "--users", "100", "--erased", "20")


def test_every_page_of_the_ledgers_benchmark_answers():
    report = run("benchmarks.ledger", "--requests", "2000", "--rounds", "1")

    assert "| With 2,000 requests |" in report
    assert "64 clients" in report


def test_no_read_of_a_replay_is_stale_and_some_are_ready():
    quickly = ("--at-once", "4", "--tags", "--model-ms", "10", "--tool-ms", "5", "--report-only")

    report = run("benchmarks.replay", "tracker", *quickly)  # it fails for a stale read

    assert int(re.search(r"\| Toolway \| (\d+)%", report)[1]) >= 40
