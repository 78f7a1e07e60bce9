"""Real Redis servers and Sentinels, started from copies of the files in `broker_config/`."""

import hashlib
import secrets
import subprocess
from contextlib import suppress

import redis

from hermes_tasks import BrokerUnavailableError
from hermes_tasks.embedded.stack import find_server
from support.machine import ROOT, free_port, missing, need
from support.waiting import eventually

KEYS_THAT_NEVER_EXPIRE = """
local found = {}
for _, key in ipairs(redis.call('KEYS', ARGV[1])) do
  if redis.call('TTL', key) == -1 then table.insert(found, key) end
end
return found
"""
EXTRA_USERS = ["spare0", "spare1", "spare2"]
SHIPPED_USERS = ["gateway", "worker", "flower"]


def password_of(user, password):
    return f"{user}-{password}"


def _digest(password):
    return hashlib.sha256(password.encode()).hexdigest()


def copy_configuration(folder, password, changes=()):
    digest = _digest(password)
    filled = {
        "PUT_THE_SHA256_OF_A_PASSWORD_HERE": digest,
        "PUT_THE_SHA256_OF_THE_FAILOVER_PASSWORD_HERE": digest,
        "PUT_THE_FAILOVER_PASSWORD_HERE": password,
        **{
            f"PUT_THE_SHA256_OF_THE_{user.upper()}_PASSWORD_HERE": _digest(password_of(user, password))
            for user in SHIPPED_USERS
        },
        **dict(changes),
    }
    folder.mkdir(exist_ok=True)
    for shipped in (ROOT / "broker_config").iterdir():
        text = shipped.read_text()
        for placeholder, value in filled.items():
            text = text.replace(placeholder, value)
        (folder / shipped.name).write_text(text)


def tls_options(folder):
    """Make a certificate at `folder / "crt"`, and return the Redis options that use it."""
    certificate, key = folder / "crt", folder / "key"
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([need("openssl"), *request.split(), "-keyout", key, "-out", certificate], check=True)
    need("redis-server")
    return ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate]


class Server:
    def __init__(self, folder, user, password, server=None):
        self.folder, self.password, self.port = folder, password, free_port()
        try:
            self._program = server or find_server()
        except BrokerUnavailableError:
            missing("redis-server")
        self.admin = redis.Redis(
            "127.0.0.1", self.port, username=user, password=password, decode_responses=True, retry=None
        )

    def start(self):
        argv = [self._program, *self.arguments, "--port", self.port, "--logfile", self.folder / "log"]
        self.process = subprocess.Popen(list(map(str, argv)), cwd=self.folder, umask=0o077)
        eventually(self._answers, "Redis to start")

    def stop(self):
        self.admin.close()
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "Redis has exited."
        with suppress(redis.ConnectionError):
            return self.admin.ping()


class Redis(Server):
    """A Redis server with the shipped users, some copies of the user `worker`, and an admin user."""

    def __init__(self, folder, config="redis.conf", options=(), server=None, password=None):
        super().__init__(folder, "tester", password or secrets.token_hex(8), server)
        self.url = f"redis://hermes:{self.password}@127.0.0.1:{self.port}/0"
        self.socket = folder / "r.sock"
        copy_configuration(folder, self.password)
        users = "".join((folder / name).read_text() for name in ("users.acl", "failover.acl")).splitlines()
        (shipped,) = (line for line in users if line.startswith("user worker "))
        rights = shipped.split(maxsplit=4)[4]
        users += [f"user {name} on >{self.password} {rights}" for name in ("hermes", *EXTRA_USERS)]
        (folder / "all.acl").write_text("\n".join([*users, f"user tester on >{self.password} ~* &* +@all\n"]))
        self.arguments = [config, "--bind", "127.0.0.1", "--dir", folder, "--aclfile", folder / "all.acl"]
        self.arguments += options
        self.start()

    def url_of(self, user):
        """Return the URL that logs in as one of the shipped users."""
        return f"redis://{user}:{password_of(user, self.password)}@127.0.0.1:{self.port}/0"


class Sentinel(Server):
    def __init__(self, folder, master_port, password, quorum, options=()):
        super().__init__(folder, "failover", password)
        changes = {
            "PUT_THE_MASTERS_HOST_HERE 6379 2": f"127.0.0.1 {master_port} {quorum}",
            "hermes 5000": "hermes 1000",
            "hermes 10000": "hermes 3000",
        }
        copy_configuration(folder, password, changes)
        self.arguments = ["sentinel.conf", "--sentinel", *options]
        self.start()

    @property
    def view(self):
        return self.admin.sentinel_master("hermes")


class Replicated:
    """A master and its Sentinels, usable in place of a `Redis`. `add_replica` gives it a replica."""

    def __init__(self, folder, sentinels=1):
        folder.mkdir()
        self._folder, self._servers, self.password = folder, [], secrets.token_hex(8)
        self.master = self._add_server()
        self.sentinels = [
            Sentinel(folder / f"sentinel-{number}", self.master.port, self.password, sentinels // 2 + 1)
            for number in range(sentinels)
        ]
        hosts = ",".join(f"127.0.0.1:{it.port}" for it in self.sentinels)
        login = f"sentinel_username=hermes&sentinel_password={self.password}"
        self.url = f"redis+sentinel://hermes:{self.password}@{hosts}/hermes/0?{login}"

    @property
    def admin(self):
        return self.master.admin

    def add_replica(self):
        self.replica = self._add_server()
        self.replica.admin.replicaof("127.0.0.1", self.master.port)
        eventually(lambda: self.replica.admin.info()["master_link_status"] == "up", "the replica")
        for sentinel in self.sentinels:
            sentinel.admin.sentinel_reset("hermes")  # or it would take 10 s to notice
        eventually(lambda: all(map(self._knows_all, self.sentinels)), "the Sentinels to find it")

    def let_replica_fall_behind(self):
        """Wait for the replica to catch up, then stop it from receiving any later write."""
        offset = self.admin.info()["master_repl_offset"]
        eventually(lambda: self.replica.admin.info()["slave_repl_offset"] >= offset, "it to catch up")
        self.admin.execute_command("ACL", "SETUSER", "failover", "-psync")
        self.admin.client_kill_filter(_type="replica")

    def await_failover(self):
        self.master = self.replica
        eventually(
            lambda: all(it.view["port"] == self.master.port for it in self.sentinels), "the failover", 60
        )

    def stop(self):
        for server in (*self.sentinels, *self._servers):
            server.stop()

    def _add_server(self):
        folder, options = self._folder / f"server-{len(self._servers)}", ["--repl-diskless-sync-delay", "0"]
        self._servers.append(Redis(folder, "replicated.conf", options, password=self.password))
        return self._servers[-1]

    def _knows_all(self, sentinel):
        replicas = sentinel.admin.sentinel_slaves("hermes")
        has_replica = any(it["master-link-status"] == "ok" for it in replicas)
        return has_replica and sentinel.view["num-other-sentinels"] == len(self.sentinels) - 1
