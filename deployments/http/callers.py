"""Whose key a request carries, the short-lived keys for browsers, and how much each caller has under way."""

import contextlib
import hashlib
import hmac
import os
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from itsdangerous import BadData, URLSafeSerializer

import omni
from deployments.http.bodies import Json
from omni.config import CallerConfig, ServerConfig
from omni.types.caller import current_caller

SECRET_PREFIX = "ek_"
MAX_SECRET = 7000  # characters; nginx takes a header of 8 kB

Kind = Literal["requests", "sockets"]


@dataclass(frozen=True)
class Keyring:
    """What the replicas of one application share. It is made where that is built."""

    environment: dict[str, str] = field(default_factory=dict, repr=False)  # the variables that hold callers' keys
    signing_key: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    @classmethod
    def of(cls, server: ServerConfig) -> Self:
        names = {caller.key_env for caller in server.api_keys.values()}
        return cls({name: value for name, value in os.environ.items() if name in names})


class Credential(NamedTuple):
    caller: str | None
    key_id: str = ""  # it tells nothing of the key; "" on a server that has none
    session: Json | None = None  # of a client secret, which opens a call and nothing else


class Callers:
    def __init__(self, server: ServerConfig, keyring: Keyring) -> None:
        self._keyring = keyring
        self._signer = URLSafeSerializer(keyring.signing_key, signer_kwargs={"digest_method": hashlib.sha256})
        self._open = Counter[tuple[str | None, Kind]]()
        self.configure(server)

    def configure(self, server: ServerConfig) -> None:
        """If it raises ConfigError, nothing has changed."""
        names: dict[str, str | None] = {}
        for name, digest in self._digests(server):
            if names.setdefault(self._key_id(digest), name) != name:
                raise omni.ConfigError(f"server.api_keys.{name} has the key of another caller; give each its own")
        self._names = names if server.has_keys else {"": None}  # by key id
        self._server = server

    def _digests(self, server: ServerConfig) -> Iterator[tuple[str | None, str]]:
        if server.api_key:
            yield None, _digest(server.api_key.get_secret_value())
        environment = os.environ | self._keyring.environment
        for name, caller in server.api_keys.items():
            key = environment.get(caller.key_env or "", "").strip()
            if not key and (caller.key_env or not caller.key_sha256):
                # The variable's name is not shown, since the key itself may have been given in its place.
                raise omni.ConfigError(
                    f"server.api_keys.{name} has no key. Set the variable that its key_env names (for `serve deploy`, "
                    "before `ray start` on every node), or give the key's SHA-256 as key_sha256"
                )
            for digest in [_digest(key), *caller.key_sha256] if key else caller.key_sha256:
                yield name, digest

    def _key_id(self, digest: str) -> str:
        return hmac.new(self._keyring.signing_key, digest.encode(), "sha256").hexdigest()[:32]

    def is_valid(self, credential: Credential) -> bool:
        """False once its key has been taken away."""
        return credential.key_id in self._names and self._names[credential.key_id] == credential.caller

    def identify(self, key: str) -> Credential | None:
        if key and (key_id := self._key_id(_digest(key))) in self._names:
            return Credential(self._names[key_id], key_id)
        if key.startswith(SECRET_PREFIX):
            return self._read_secret(key)
        return None if self._server.has_keys else Credential(None)

    def issue_secret(self, credential: Credential, expires_at: int, session: Json) -> str:
        """It holds all that a replica must know, so that none has to store it."""
        secret = SECRET_PREFIX + self._signer.dumps([credential.key_id, expires_at, session])
        if len(secret) > MAX_SECRET:
            problem = f"the session's settings would make the secret over {MAX_SECRET} characters long"
            raise omni.InvalidRequest(f"{problem}; send long instructions and tools by session.update", "session")
        return secret

    def _read_secret(self, secret: str) -> Credential | None:
        try:
            key_id, expires_at, session = self._signer.loads(secret.removeprefix(SECRET_PREFIX))
        except BadData:
            return None
        if key_id not in self._names or time.time() >= expires_at:
            return None
        return Credential(self._names[key_id], key_id, session)

    @contextlib.contextmanager
    def counted(self, kind: Kind) -> Iterator[None]:
        """One more of the present caller's, or Overloaded."""
        name = current_caller.get().name
        caller = self._server.api_keys.get(name or "", CallerConfig())
        limit = caller.max_requests if kind == "requests" else caller.max_sockets
        if limit is not None and self._open[name, kind] >= limit:
            raise omni.Overloaded(f"{name} may have {limit} {kind} at once; let one end, or raise its max_{kind}")
        self._open[name, kind] += 1
        try:
            yield
        finally:
            self._open[name, kind] -= 1


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
