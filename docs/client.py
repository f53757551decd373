"""A client for shards that `reshard` moves. It needs psycopg 3.

    python client.py s0=postgres://app@db0/shop s1=postgres://app@db1/shop < tenants.txt

For each tenant on stdin it adds a note, and prints the tenant and the note's id.
"""

import sys
import time
from collections.abc import Callable
from typing import TypeVar

import psycopg
from psycopg.rows import TupleRow

T = TypeVar("T")
Connection = psycopg.Connection[TupleRow]

MOVED = "RS001"
TRY_AGAIN = "40001"


class Shards:
    """Remembers each key's shard, and lets the shards correct it."""

    def __init__(self, urls: dict[str, str]) -> None:
        self.connections = {name: psycopg.connect(url, autocommit=True) for name, url in urls.items()}
        self.owners: dict[int, str] = {}

    def owner(self, key: int) -> str:
        if key not in self.owners:
            anywhere = next(iter(self.connections.values()))
            [(owner,)] = anywhere.execute("SELECT write_shard FROM reshard.route(%s)", [key])
            if owner is None:
                raise LookupError(f"the map is a directory that does not list {key}")
            self.owners[key] = owner
        return self.owners[key]

    def transaction(self, key: int, work: Callable[[Connection], T], seconds: float = 10) -> T:
        """Runs `work` on the key's shard and commits, trying again through a switch."""
        deadline = time.monotonic() + seconds
        while True:
            connection = self.connections[self.owner(key)]
            try:
                with connection.transaction():
                    connection.execute("SELECT reshard.enter(%s)", [key])
                    return work(connection)
            except psycopg.Error as error:
                if error.sqlstate not in (MOVED, TRY_AGAIN) or time.monotonic() > deadline:
                    raise
                if error.sqlstate == MOVED:
                    _, self.owners[key], _epoch = str(error.diag.message_primary).split()
                time.sleep(0.005)


def add_note(shards: Shards, tenant: int) -> int:
    def insert(connection: Connection) -> int:
        statement = "INSERT INTO notes (tenant_id, version, body) VALUES (%s, 0, 'hello') RETURNING id"
        [(note,)] = connection.execute(statement, [tenant])
        return int(note)

    return shards.transaction(tenant, insert)


def main() -> None:
    shards = Shards(dict(argument.split("=", 1) for argument in sys.argv[1:]))
    for line in sys.stdin:
        print(int(line), add_note(shards, int(line)), flush=True)


if __name__ == "__main__":
    main()
