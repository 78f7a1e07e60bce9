"""Logs in to an SSH host with key files, certificates and the SSH agent."""

import base64
import copy
import os
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import paramiko
from paramiko.agent import AgentSSH
from paramiko.pkey import PublicBlob, UnknownKeyType

from hermes_tasks.backends.base import BackendError
from hermes_tasks.backends.ssh_config import Hop

AGENT_TIMEOUT = 60  # an agent may ask its owner before it signs
_DEFAULT_FILES = ("~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519")
_PRIVATE_KEY_MAGIC = b"openssh-key-v1\0"
_UNREADABLE = (OSError, ValueError, IndexError, paramiko.SSHException, UnknownKeyType)


class KeyLogin:
    """An `auth_strategy` for paramiko, which tries the keys that the settings name and then the agent's.

    If the settings name no key, the default key files are tried last.
    """

    def __init__(self, hop: Hop, key_file: str | None) -> None:
        own = [os.path.expanduser(key_file)] if key_file else []
        if own and not os.access(own[0], os.R_OK):
            raise BackendError("The file in terminal.ssh_key is missing, or the worker may not read it")
        self._hop = hop
        listed = [*own, *hop.files("identityfile")]
        self._named = [it for it in listed if os.access(it, os.R_OK) or os.access(f"{it}.pub", os.R_OK)]

    def authenticate(self, transport: paramiko.Transport) -> None:
        is_refused = False
        with closing(_SshAgent(self._hop.agent_socket)) as agent:
            for key in self._candidates(list(agent.get_keys())):
                try:
                    transport.auth_publickey(self._hop.user, key)
                except paramiko.AuthenticationException:
                    is_refused = True
                except (paramiko.SSHException, EOFError):
                    if not is_refused:
                        raise
                    break  # a server hangs up after a few refusals
                if transport.is_authenticated():
                    return
        raise paramiko.AuthenticationException("no key was accepted")

    def _candidates(self, agent_keys: list[paramiko.AgentKey]) -> Iterator[paramiko.PKey]:
        """Yield each key once with each of its certificates, and then without one."""
        files = self._named or list(map(os.path.expanduser, _DEFAULT_FILES))
        beside = (f"{path.removesuffix('-cert.pub').removesuffix('.pub')}-cert.pub" for path in files)
        certificates = [
            *filter(None, map(_public_blob, [*self._hop.files("certificatefile"), *beside])),
            *(PublicBlob(key.name, key.blob) for key in agent_keys if "-cert-" in key.name),
        ]
        offered: set[bytes] = set()
        for key in self._keys(files, agent_keys):
            own = [it for it in certificates if _extract_public_key(it) == key.asbytes()]
            for certificate in (*own, None):
                if (blob := certificate.key_blob if certificate else key.asbytes()) not in offered:
                    offered.add(blob)
                    yield _with_certificate(key, certificate)

    def _keys(self, files: list[str], agent_keys: list[paramiko.AgentKey]) -> Iterator[paramiko.PKey]:
        others = [] if self._hop.is_enabled("identitiesonly") else agent_keys
        if not self._named:
            yield from others
        for path in files:
            if key := _private_key(path.removesuffix("-cert.pub")):
                yield key
            else:  # the key has a passphrase, or only its public half is on disk
                public = _public_key(path)
                yield from (it for it in agent_keys if it.asbytes() == public)
        yield from others


class _SshAgent(AgentSSH):
    """The SSH agent at a given socket. Paramiko's own `Agent` can only use `SSH_AUTH_SOCK`."""

    def __init__(self, path: str | None) -> None:
        super().__init__()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(AGENT_TIMEOUT)
        if path:
            with suppress(OSError, paramiko.SSHException):  # an agent that is gone has no keys
                self._socket.connect(path)
                self._connect(self._socket)  # type: ignore[attr-defined]

    def close(self) -> None:
        self._socket.close()


def _with_certificate(key: paramiko.PKey, certificate: PublicBlob | None) -> paramiko.PKey:
    if isinstance(key, paramiko.AgentKey):
        candidate: paramiko.PKey = paramiko.AgentKey(key.agent, key.asbytes())
    else:
        candidate = copy.copy(key)
    candidate.public_blob = certificate
    return candidate


def _private_key(path: str) -> paramiko.PKey | None:
    # Try RSA last, because its parser also accepts other kinds of key.
    for kind in (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey):
        with suppress(*_UNREADABLE):
            return kind.from_private_key_file(path)
    return None


def _public_key(path: str) -> bytes | None:
    if blob := _public_blob(path) or _public_blob(f"{path}.pub"):
        return _extract_public_key(blob)
    with suppress(*_UNREADABLE):  # OpenSSH's own format keeps the public half unencrypted
        data = base64.b64decode(Path(path).read_bytes().split(b"-----")[2])
        if data.startswith(_PRIVATE_KEY_MAGIC):
            fields = paramiko.Message(data.removeprefix(_PRIVATE_KEY_MAGIC))
            for _ in ("cipher", "key derivation", "its options"):
                fields.get_binary()
            fields.get_int()
            return fields.get_binary()
    return None


def _public_blob(path: str) -> PublicBlob | None:
    with suppress(*_UNREADABLE):
        return PublicBlob.from_string(Path(path).read_text("utf-8-sig"))
    return None


def _extract_public_key(blob: PublicBlob) -> bytes:
    """Return the bare public key of `blob`, which is a key or a certificate."""
    with suppress(*_UNREADABLE):
        return paramiko.PKey.from_type_string(blob.key_type.partition("-cert-")[0], blob.key_blob).asbytes()
    return blob.key_blob
