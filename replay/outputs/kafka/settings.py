"""Where and how to publish, checked before anything connects."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, Literal

from replay.errors import OutputError, SettingError, short_repr

Timestamp = Literal["data", "send"]

TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_SECRET = re.compile(r"password|passphrase|secret|jaas|key\.pem|oauthbearer\.config")
_OWN = {"bootstrap.servers": "servers", "metadata.broker.list": "servers", "group.id": "group"}


@dataclass(frozen=True)
class KafkaSettings:
    topic: str
    servers: str
    group: str | None
    timestamp: Timestamp
    config: Mapping[str, Any] = field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.topic, str) or not TOPIC.fullmatch(self.topic):
            raise SettingError(
                f"{short_repr(self.topic)} cannot be a topic: a name has only letters, digits, '.', '_' and '-'."
            )
        if not isinstance(self.servers, str) or not self.servers.strip(", ") or "@" in self.servers:
            raise SettingError("servers must name the brokers, as in 'host1:9092,host2:9092'. A login goes in config.")
        if not (self.group is None or (isinstance(self.group, str) and self.group)):
            raise SettingError(f"group must be the group.id of your consumer, not {short_repr(self.group)}.")
        if self.timestamp not in ("data", "send"):
            raise SettingError(f"timestamp must be 'data' or 'send', not {short_repr(self.timestamp)}.")
        if not isinstance(self.config, Mapping):
            raise SettingError("config must be a dictionary of client settings, such as {'compression.type': 'lz4'}.")
        for name in _OWN.keys() & self.config.keys():
            raise SettingError(f"Give {name} as {_OWN[name]}, not in config.")
        if "0" in (str(self.config.get(name)) for name in ("acks", "request.required.acks")):
            raise SettingError("With acks=0 the broker confirms nothing, so no row would ever be known to be done.")
        if "transactional.id" in self.config:
            raise SettingError("Rows are not sent in transactions. Leave transactional.id out of config.")
        if find_spec("confluent_kafka") is None:
            raise OutputError("Kafka needs the confluent-kafka package: pip install 'table-replay[kafka]'.")

    def without_secrets(self, text: str) -> str:
        for name, value in self.config.items():
            if _SECRET.search(str(name)) and str(value):
                text = text.replace(str(value), "***")
        return text
