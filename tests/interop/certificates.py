"""Certificates and keys, made by the `openssl` command."""

import functools
import itertools
import ssl
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

DAY = 24 * 3600
P256 = ("genpkey", "-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-256")
LOOPBACK_NAMES = "subjectAltName=DNS:localhost,IP:127.0.0.1"
_AUTHORITY = ("basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign")

# Only `openssl ca` can give a certificate dates in the past, and it needs a database.
_SETTINGS = """
[ca]
default_ca = own
[own]
database = index
new_certs_dir = .
rand_serial = yes
unique_subject = no
default_md = sha256
copy_extensions = copy
x509_extensions = extensions
policy = policy
[extensions]
subjectKeyIdentifier = hash
[policy]
commonName = optional
organizationName = optional
"""


def openssl(*arguments, stdin=None, cwd=None):
    done = subprocess.run(["openssl", *arguments], input=stdin, cwd=cwd, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@dataclass
class Identity:
    """The files of a certificate and its key, and the Unix time at which it expires."""

    certificate: Path
    key: Path
    expiry: int

    @property
    def der(self):
        return ssl.PEM_cert_to_DER_cert(self.certificate.read_text())


class Authority:
    """A root authority, or with `parent` an intermediate one."""

    def __init__(self, folder, parent=None):
        self.folder, self._numbers = folder, itertools.count()
        (folder / "settings").write_text(_SETTINGS)
        (folder / "index").touch()
        subject, signer = f"/CN={folder.name}", parent or self
        own = signer._sign(subject, _AUTHORITY, P256, days=(-100, 400), is_root=parent is None)
        self.certificate, self._key = own.certificate, own.key

    @functools.cached_property
    def broker(self):
        """One good certificate for loopback, which tests share."""
        return self.issue("broker")

    def issue(self, name, extension=LOOPBACK_NAMES, key=P256, days=(-1, 90)):
        """`key` is the command that makes one, and `days` are the ends of its validity, from now."""
        return self._sign(f"/CN={name}" if name else "/O=Nameless", [extension], key, days)

    def client(self, identity=None):
        """OpenSSL's settings for a client that trusts this authority alone."""
        return _holding(ssl.create_default_context(cafile=self.certificate), identity)

    def server(self, identity):
        """OpenSSL's settings for a server that trusts this authority alone."""
        return _holding(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.certificate), identity)

    def _sign(self, subject, extensions, make_key, days, is_root=False):
        stem = self.folder / f"issued-{next(self._numbers)}"
        start, end = (int(time.time()) + count * DAY for count in days)
        made = Identity(stem.with_suffix(".pem"), stem.with_suffix(".key"), end)
        made.key.write_bytes(openssl(*make_key))
        added = [word for extension in extensions for word in ("-addext", extension)]
        openssl("req", "-new", "-key", made.key, "-subj", subject, *added, "-out", stem)
        signer = ["-selfsign", "-keyfile", made.key] if is_root else ["-cert", self.certificate, "-keyfile", self._key]
        dates = ["-startdate", _stamp(start), "-enddate", _stamp(end)]
        files = ["-config", "settings", "-in", stem, "-out", made.certificate]
        openssl("ca", "-batch", "-notext", *files, *signer, *dates, cwd=self.folder)
        return made


def _holding(context, identity):
    if identity:
        context.load_cert_chain(identity.certificate, identity.key)
    return context


def _stamp(seconds):
    return time.strftime("%Y%m%d%H%M%SZ", time.gmtime(seconds))
