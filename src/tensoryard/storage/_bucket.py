"""The way to one bucket: obstore's clients, and what a cloud's profile must say for them."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from datetime import timedelta
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from tensoryard.storage._obstore_errors import Complaint, Failure, Remedy

if TYPE_CHECKING:
    from obstore.store import ObjectStore, RetryConfig

# Until a server has answered, a failure is likely a wrong address, which should be reported in seconds.
FIRST_RETRIES: RetryConfig = {"max_retries": 10, "retry_timeout": timedelta(minutes=3)}
# From then on, a job should outlive a restart of the server. The random pauses hardly grow at base 2.
RETRIES: RetryConfig = {
    "max_retries": 200,
    "retry_timeout": timedelta(minutes=3),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=10), "base": 4},
}
SILENCE = timedelta(seconds=60)  # After which a request is made again.
_LONGEST_REQUEST = timedelta(minutes=10)  # The default of 30 s would fail a slow link that makes progress.

Settings = frozenset[tuple[str, str]]  # A cloud's environment variables.


def settings_of(prefix: str) -> Settings:
    return frozenset(item for item in os.environ.items() if item[0].startswith(prefix))


def obstore_stores(scheme: str) -> Any:
    try:
        import obstore.store
    except ImportError as error:
        raise ImportError(f"{scheme}:// paths need obstore: pip install obstore") from error
    return obstore.store


class Patience(Enum):
    LITTLE = auto()
    USUAL = auto()  # Little, until the server has answered.
    UPLOAD = auto()  # obstore counts the time of sending as silence, so this has no limit on that.


class Bucket(ABC):
    """Each cloud has a subclass."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, dict(settings)
        self.has_answered = self.is_probed = False
        self._clients: tuple[dict[str, str], dict[Patience, ObjectStore]] | None = None

    def config(self) -> dict[str, str]:
        """For the clients, beyond what they read by themselves; with keys that are good for some minutes."""
        return {}

    @abstractmethod
    def connect(self, config: Any, options: Any, retries: RetryConfig) -> ObjectStore: ...

    @abstractmethod
    def failure_of(self, complaint: Complaint, where: str) -> Failure:
        """What the cloud's own codes mean, and otherwise `usual_failure`."""

    def apply(self, remedy: Remedy) -> None:  # noqa: B027
        """Prepare another try."""

    def client(self, patience: Patience = Patience.USUAL) -> ObjectStore:
        config, clients = self.config(), self._clients
        if clients is None or clients[0] != config:
            clients = self._clients = config, self._connect_all(config)
        is_untried = patience is Patience.USUAL and not self.has_answered
        return clients[1][Patience.LITTLE if is_untried else patience]

    def _connect_all(self, config: dict[str, str]) -> dict[Patience, ObjectStore]:
        for_uploads = {"timeout": _LONGEST_REQUEST}
        options = for_uploads | {"read_timeout": SILENCE}
        return {
            Patience.LITTLE: self.connect(config, options, FIRST_RETRIES),
            Patience.USUAL: self.connect(config, options, RETRIES),
            Patience.UPLOAD: self.connect(config, for_uploads, RETRIES),
        }
