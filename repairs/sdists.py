"""Fetch the two pinned source archives from wherever pip is configured to look.

``pip download`` cannot do it: it runs each archive's ``setup.py``, which is what is broken.
"""

from __future__ import annotations

import ast
import base64
import hashlib
import html
import http.client
import netrc
import os
import re
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

FOLDER_VARIABLE = "CHAINER_MGPU_SDISTS"
_PYPI = "https://pypi.org/simple"
_ATTEMPTS = 3


class BuildError(Exception):
    """An archive could not be fetched or repaired."""


@dataclass(frozen=True)
class Sdist:
    name: str
    version: str
    sha256: str
    packages: tuple[str, ...]
    copyright: str | None = None  # for an archive that lacks its project's licence file

    @property
    def filename(self) -> str:
        return f"{self.name}-{self.version}.tar.gz"


SDISTS = (
    Sdist(
        "chainer",
        "7.8.1",
        "179f06176f8d7a42385bc7811956db04e68213cfe30f5081491b9e2b6ff70de8",
        packages=("chainer", "chainerx", "onnx_chainer"),
    ),
    Sdist(
        "chainercv",
        "0.13.1",
        "84214bd2fc191dacd73a95342ac45ded36232fc588825458752ec57df5e97ded",
        packages=("chainercv",),
        copyright="Copyright (c) 2017 Yusuke Niitani",
    ),
)


def read_pip_settings() -> dict[str, str]:
    """pip's options for ``install``, from its files and ``PIP_*`` variables, then uv's index."""
    listing = subprocess.run(
        [sys.executable, "-X", "utf8", "-m", "pip", "config", "list"],
        capture_output=True,
        encoding="utf-8",
    ).stdout
    settings = {}
    for section in ("global", "install"):
        for key, value in re.findall(rf"(?m)^{section}\.([\w-]+)=(.*)$", listing):
            settings[key] = ast.literal_eval(value)
    for variable, value in os.environ.items():
        if variable.startswith("PIP_") and value:
            settings[variable[4:].lower().replace("_", "-")] = value
    if uv_index := os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
        settings.setdefault("index-url", uv_index)
    return settings


def fetch(sdist: Sdist, settings: Mapping[str, str]) -> bytes:
    """The archive's bytes, from the first place that has them with the pinned hash."""
    failures = []
    for place in _places(sdist, settings):
        try:
            content = _read_archive(place, sdist.filename, settings)
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"{_without_login(place)}: {error}")
            continue
        if hashlib.sha256(content).hexdigest() == sdist.sha256:
            return content
        failures.append(f"{_without_login(place)}: its SHA-256 is not {sdist.sha256}")
    raise BuildError(
        f"Cannot get {sdist.filename}, which is repaired and installed with chainer-mgpu.\n"
        + "".join(f"  {failure}\n" for failure in failures)
        + "Name your index in PIP_INDEX_URL or pip's configuration file (a build cannot see "
        f"--index-url), or put the file in a folder and name that in {FOLDER_VARIABLE}."
    )


def _places(sdist: Sdist, settings: Mapping[str, str]) -> Iterator[str]:
    """Folders that may hold the archive, and pages that may link to it."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        yield folder
    yield from settings.get("find-links", "").split()
    if settings.get("no-index", "0").lower() in ("0", "false", "no", "off"):
        indexes = [settings.get("index-url", _PYPI), *settings.get("extra-index-url", "").split()]
        yield from (f"{index.rstrip('/')}/{sdist.name}/" for index in indexes)


def _read_archive(place: str, filename: str, settings: Mapping[str, str]) -> bytes:
    parts = urlsplit(place)
    if parts.scheme not in ("http", "https"):
        folder = urllib.request.url2pathname(parts.path) if parts.scheme == "file" else place
        return Path(folder, filename).read_bytes()
    page_url, page = _download(_without_login(place), place, settings)
    for link in re.findall(r"""href=["']([^"']+)""", page.decode(errors="replace")):
        url = urldefrag(urljoin(page_url, html.unescape(link))).url
        if unquote(urlsplit(url).path).endswith(f"/{filename}"):
            return _download(_without_login(url), place, settings)[1]
    raise FileNotFoundError("the page does not list it")


def _download(url: str, index: str, settings: Mapping[str, str]) -> tuple[str, bytes]:
    """Returns the address after redirects, and the content."""
    request = urllib.request.Request(url, headers={"Accept": "text/html, */*;q=0.1"})
    if login := _login(url, index):
        # Unredirected, so that a password never follows a redirect to another host.
        token = base64.b64encode(login.encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")

    context = ssl.create_default_context(cafile=settings.get("cert"))
    if "client-cert" in settings:
        context.load_cert_chain(settings["client-cert"])
    host = urlsplit(url)
    if {host.netloc, host.hostname} & set(settings.get("trusted-host", "").split()):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    proxies = dict.fromkeys(("http", "https"), settings["proxy"]) if "proxy" in settings else None
    opener = urllib.request.build_opener(
        urllib.request.HTTPSHandler(context=context), urllib.request.ProxyHandler(proxies)
    )

    attempts_left = _ATTEMPTS
    while True:
        try:
            with opener.open(request, timeout=60) as response:
                return response.url, response.read()
        except (OSError, http.client.HTTPException) as error:
            attempts_left -= 1
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500
            if refused or not attempts_left:
                raise


def _login(url: str, index: str) -> str | None:
    """``user:password`` for `url`: the index's own if it is the same server, else from netrc."""
    target, source = urlsplit(url), urlsplit(index)
    if source.username and target[:2] == urlsplit(_without_login(index))[:2]:
        return f"{unquote(source.username)}:{unquote(source.password or '')}"
    try:
        entry = netrc.netrc(os.environ.get("NETRC")).authenticators(target.hostname or "")
    except (OSError, netrc.NetrcParseError):
        return None
    return f"{entry[0]}:{entry[2]}" if entry else None


def _without_login(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1)


if __name__ == "__main__":  # python -m repairs.sdists FOLDER, for a set-up with no network
    try:
        for each in SDISTS:
            Path(sys.argv[1], each.filename).write_bytes(fetch(each, read_pip_settings()))
    except BuildError as failure:
        sys.exit(str(failure))
