"""A broker with TLS, and a tunnel that puts OpenSSL at the other end of a connection."""

import asyncio
import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import threading
import time

from harness import PATIENCE, Broker, free_port

URI = "bmq://priority/q"

ACCESS = '[access.users.desk]\npassword = "{hash}"\nread = ["*"]\nwrite = ["*"]'
"""One user, whose password has this hash."""


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def run(program, *arguments, stdin="", password=""):
    environment = {**os.environ, "TICKSPOOL_PASSWORD": password}
    command = [program, *arguments]
    return subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True, timeout=PATIENCE)


class TlsBroker(Broker):
    """It also listens with TLS, and takes client certificates of `authority`. Its log is kept in a file."""

    def __init__(self, program, folder, authority):
        super().__init__(program, folder)
        self.authority, self.tls_port, self.stderr = authority, free_port(), (folder / "log").open("ab")
        self.certificate, self.key, self.client_ca = folder / "tls.crt", folder / "tls.key", folder / "ca.crt"
        self.install(authority.broker)
        shutil.copy(authority.certificate, self.client_ca)

    def install(self, identity):
        shutil.copy(identity.certificate, self.certificate)
        shutil.copy(identity.key, self.key)

    def tls_flags(self):
        files = ["--tls-cert", self.certificate, "--tls-key", self.key, "--tls-client-ca", self.client_ca]
        return ["--tls-listen", f"127.0.0.1:{self.tls_port}", *files]

    def start(self, *flags, access=""):
        (self.folder / "settings.toml").write_text(access)
        self.flags = ["--config", self.folder / "settings.toml", "--partitions", "1", *self.tls_flags(), *flags]
        super().start()

    def log(self):
        return (self.folder / "log").read_text()

    def wait_for_line(self, *parts):
        wait_until(lambda: any(all(it in line for it in parts) for line in self.log().splitlines()), parts)

    def dial(self):
        return socket.create_connection(("127.0.0.1", self.tls_port), PATIENCE)

    def shake_hands(self, context=None, name="localhost"):
        return (context or self.authority.client()).wrap_socket(self.dial(), server_hostname=name)

    def presented(self):
        """The certificate that a new connection gets, as DER."""
        with self.shake_hands() as connection:
            return connection.getpeercert(binary_form=True)

    def get(self, path, context=None, headers=None):
        """The status and the body of a page, over HTTPS if there is a context."""
        address = {"host": "127.0.0.1", "port": int(self.http_address.split(":")[1]), "timeout": PATIENCE}
        client = http.client
        link = client.HTTPSConnection(**address, context=context) if context else client.HTTPConnection(**address)
        with contextlib.closing(link):
            link.request("GET", path, headers=headers or {})
            response = link.getresponse()
            return response.status, response.read().decode()


class Tunnel:
    """Copies bytes between its own port and `target`, with TLS on the side whose context is given."""

    def __init__(self, target, server=None, client=None):
        self.connection_count = 0
        self._target, self._server, self._client = int(target), server, client

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._stopped, self._runner = asyncio.Event(), asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._runner.run, args=[self._serve()])
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()
        self._runner.close()

    async def _serve(self):
        server = await asyncio.start_server(self._join, sock=self._listener, ssl=self._server)
        await self._stopped.wait()
        server.close()

    async def _join(self, reader, writer):
        self.connection_count += 1
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target, ssl=self._client)
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
