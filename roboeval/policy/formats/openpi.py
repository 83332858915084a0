"""A policy on another machine, over openpi's protocol: msgpack messages on a WebSocket."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import msgpack
import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidMessage, WebSocketException
from websockets.sync.client import ClientConnection, connect

from roboeval.config.policy import PolicySpec
from roboeval.config.rollout import RolloutConfig
from roboeval.errors import CheckpointError, ConfigError, TimedOutError, first_line
from roboeval.policy.base import Arrays, Call, Model, ModelInfo, is_text
from roboeval.policy.spec import overridden, refuse_another_model

API_KEY_VARIABLE = "ROBOEVAL_API_KEY"
_MAX_REPLY_BYTES = 2**28
_BUSY_S = 1.0
"""A server that drops a handshake after this long was busy. Sooner, it has refused."""


class RemoteModel(Model):
    """A policy server. Each episode connects anew, so a late reply can never reach the next."""

    def __init__(self, url: str, config: RolloutConfig) -> None:
        refuse_another_model(config, "a policy server", backend=None)
        if config.device not in ("auto", "cpu"):
            raise ConfigError("A remote policy runs where its server does. Drop --device.")
        self._url, self._open = url, ExitStack()
        details = {"format": "openpi server"}
        info = ModelInfo("remote", "remote", details=details, text_input="prompt")
        super().__init__(overridden(PolicySpec(), config, remote=True), info)
        self._connection = self._connect()

    def predict(self, inputs: Arrays, call: Call) -> Arrays:
        message: dict[str, Any] = {} if self.spec.prompt is None else {"prompt": self.spec.prompt}
        for name, batch in inputs.items():
            *groups, key = name.split(".")
            inner = message
            for group in groups:
                inner = inner.setdefault(group, {})
            inner[key] = batch[0] if is_text(batch) else _encoded(batch[0])
        with self._talking():
            self._connection.send(msgpack.packb(message))
            reply = self._receive(self._connection)
        arrays = {key: v for key, v in reply.items() if isinstance(v, np.ndarray | list)}
        return {name: np.asarray(arrays[name])[None] for name in call.outputs or arrays}

    def reset(self, seed: int) -> None:
        self.close()
        self._connection = self._connect()

    def holds_state(self) -> bool:
        return True

    def close(self) -> None:
        self._open.close()

    def _connect(self) -> ClientConnection:
        """openpi's server shakes no hands while it infers, and drops those that waited too long."""
        deadline = time.monotonic() + self.spec.timeout_s
        with self._talking():
            while (started := time.monotonic()) < deadline:
                try:
                    return self._handshake(deadline - started)
                except (InvalidMessage, ConnectionClosed, ConnectionResetError):
                    if time.monotonic() - started < _BUSY_S:
                        raise
            raise TimeoutError

    def _handshake(self, timeout_s: float) -> ClientConnection:
        key = os.environ.get(API_KEY_VARIABLE)
        opening = connect(
            self._url,
            additional_headers={"Authorization": f"Api-Key {key}"} if key else None,
            compression=None,
            max_size=_MAX_REPLY_BYTES,
            open_timeout=timeout_s,
            close_timeout=1,
            ping_interval=None,  # A server that is busy inferring doesn't answer pings.
        )
        connection = self._open.enter_context(opening)
        self._receive(connection)  # It introduces itself first.
        return connection

    def _receive(self, connection: ClientConnection) -> dict[str, Any]:
        reply = connection.recv(self.spec.timeout_s)
        if isinstance(reply, str):
            raise CheckpointError(f"The server at {self._url} failed:\n{reply[-900:]}")
        message = msgpack.unpackb(reply, object_hook=_decoded)
        if not isinstance(message, dict):
            raise ValueError("its reply isn't a mapping")
        return message

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise TimedOutError(
                f"{self._url} didn't answer in time. policy.timeout_s is {self.spec.timeout_s:g}."
            ) from None
        except (OSError, WebSocketException, ValueError, TypeError) as error:
            raise CheckpointError(
                f"Can't talk to an openpi policy server at {self._url}: {first_line(error)}"
            ) from None


def _encoded(array: np.ndarray) -> dict[bytes, Any]:
    fields = {b"dtype": array.dtype.str, b"shape": array.shape, b"data": array.tobytes()}
    return {b"__ndarray__": True, **fields}


def _decoded(mapping: dict[Any, Any]) -> Any:
    if b"__ndarray__" in mapping:
        # frombuffer refuses arrays of objects, so a reply can hold numbers but never pointers.
        return np.frombuffer(mapping[b"data"], mapping[b"dtype"]).reshape(mapping[b"shape"])
    return mapping[b"data"] if b"__npgeneric__" in mapping else mapping
