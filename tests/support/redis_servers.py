"""Real Redis servers on loopback, single and Cluster, and the fixtures that hand them out."""

import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support import needs
from tests.support.background import eventually


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _once_connected(condition):
    def holds():
        with suppress(redis.ConnectionError):
            return condition()

    eventually(holds)


class RedisServer:
    """Not running until `start`, or `with`. It keeps its port and its data across restarts."""

    def __init__(self, folder, *, password=None, cluster=False):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port, self.bus_port = free_ports(2)
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 0))
        self._process = None
        self.settings = {"bind": "127.0.0.1", "port": self.port, "save": "", "appendonly": "yes", "logfile": "log"}
        if password:
            self.settings["requirepass"] = password
        if cluster:
            self.settings |= {"cluster-enabled": "yes", "cluster-port": self.bus_port}

    def start(self):
        if self._process is None:
            options = [word for name, value in self.settings.items() for word in (f"--{name}", str(value))]
            self._process = subprocess.Popen([needs.program("redis-server"), *options], cwd=self.folder)
            _once_connected(self.client.ping)
        return self

    def stop(self):
        self._end(signal.SIGTERM)

    def kill(self):
        self._end(signal.SIGKILL)

    def pause(self):
        """It still accepts connections, and answers nothing."""
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def flush(self):
        self.client.flushall()

    def _end(self, how):
        if self._process is not None:
            self.client.close()
            self._process.send_signal(how)
            self.resume()
            self._process.wait()
            self._process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class RedisCluster:
    """Three primaries. Not running until `start`, or `with`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.nodes = []

    @property
    def url(self):
        return self.nodes[0].url

    def start(self):
        for number, slots in enumerate([(0, 5460), (5461, 10922), (10923, 16383)]):
            node = RedisServer(self.folder / str(number), cluster=True).start()
            node.client.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER SET-CONFIG-EPOCH", number + 1)
            for other in self.nodes:
                node.client.execute_command("CLUSTER MEET", "127.0.0.1", other.port, other.bus_port)
            self.nodes.append(node)
        self.wait_until_whole()
        return self

    def wait_until_whole(self):
        _once_connected(lambda: all(node.client.cluster("INFO")["cluster_state"] == "ok" for node in self.nodes))

    def stop(self):
        for node in self.nodes:
            node.kill()

    def flush(self):
        for node in self.nodes:
            node.flush()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_):
        self.stop()


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with RedisCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def redis_url(shared_redis):
    """An empty Redis."""
    shared_redis.flush()
    return shared_redis.url


@pytest.fixture
def cluster_url(shared_cluster):
    """One node of an empty Redis Cluster."""
    shared_cluster.flush()
    return shared_cluster.url


@pytest.fixture
def own_redis(tmp_path):
    """A running `RedisServer` that the test may break."""
    with RedisServer(tmp_path / "redis") as server:
        yield server
