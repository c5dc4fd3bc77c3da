"""A PostgreSQL server of a test's own, on a loopback port."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

# It refuses to run as root.
USER = "nobody" if os.getuid() == 0 else None


class Postgres:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.folder, self.port = folder, probe.getsockname()[1]
        self.url = f"postgresql://hone:hunter2@127.0.0.1:{self.port}/postgres"
        (folder / "password").write_text("hunter2")
        self.run(
            "initdb", "--username=hone", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync"
        )

    def run(self, program, *arguments):
        program = shutil.which(program, path=os.environ.get("POSTGRES_BIN"))
        assert program, "these tests need PostgreSQL with pgvector, in $POSTGRES_BIN or on the PATH"
        subprocess.run([program, "-D", "data", *arguments], cwd=self.folder, user=USER, check=True)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
        self.run("pg_ctl", "start", "--log=log", "-o", options)

    def stop(self):
        self.run("pg_ctl", "stop", "--mode=fast")


@contextmanager
def running_postgres():
    with tempfile.TemporaryDirectory() as folder:
        if USER:
            shutil.chown(folder, USER)
        server = Postgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
