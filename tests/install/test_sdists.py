"""Fetching the archives, against an index on this machine's loopback."""

import base64
import hashlib
import http.server
import threading

import pytest

from repairs import sdists
from repairs.stack import apply_repairs
from repairs.table import Repair

CONTENT = b"an archive"
SDIST = sdists.Sdist("demo", "1.0", hashlib.sha256(CONTENT).hexdigest(), ("demo",))
LOGIN = "Basic " + base64.b64encode(b"me:p@ss").decode()


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch, tmp_path):
    monkeypatch.delenv(sdists.FOLDER_VARIABLE, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def serve():
    """Starts a server for ``{path: bytes, or an address to redirect to}``."""
    servers = []

    def start(pages, login=None):
        logins = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                logins.append(self.headers["Authorization"])
                page = pages.get(self.path)
                if login and logins[-1] != login:
                    return self.send_error(401)
                if page is None:
                    return self.send_error(404)
                self.send_response(302 if isinstance(page, str) else 200)
                self.send_header("Location", page if isinstance(page, str) else "")
                self.end_headers()
                self.wfile.write(b"" if isinstance(page, str) else page)

            def log_message(self, *_):
                pass

        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        servers.append(server)
        return f"127.0.0.1:{server.server_port}", logins

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def index_with(archive):
    page = (
        b'<a href="../../f/demo-0.9.tar.gz">x</a><a href="../../f/demo-1.0.tar.gz#sha256=0">y</a>'
    )
    return {"/simple/demo/": page, "/f/demo-1.0.tar.gz": archive}


def test_login_in_the_address(serve):
    host, _ = serve(index_with(CONTENT), LOGIN)
    assert sdists.fetch(SDIST, {"index-url": f"http://me:p%40ss@{host}/simple"}) == CONTENT


def test_login_in_netrc(serve, tmp_path):
    host, _ = serve(index_with(CONTENT), LOGIN)
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password p@ss\n")
    assert sdists.fetch(SDIST, {"index-url": f"http://{host}/simple/"}) == CONTENT


def test_login_does_not_follow_a_redirect(serve):
    storage, logins = serve({"/blob": CONTENT})
    host, _ = serve(index_with(f"http://{storage}/blob"), LOGIN)
    assert sdists.fetch(SDIST, {"index-url": f"http://me:p%40ss@{host}/simple"}) == CONTENT
    assert logins == [None]


def test_refusal_names_the_index_but_not_the_password(serve):
    host, _ = serve(index_with(CONTENT), LOGIN)
    with pytest.raises(sdists.BuildError, match=f"http://{host}/simple/demo/: .*401") as error:
        sdists.fetch(SDIST, {"index-url": f"http://me:secret@{host}/simple"})
    assert "secret" not in str(error.value)


def test_a_wrong_archive_is_never_used(serve):
    bad, _ = serve(index_with(b"tampered"))
    good, _ = serve(index_with(CONTENT))
    settings = {"index-url": f"http://{bad}/simple"}
    with pytest.raises(sdists.BuildError, match="SHA-256"):
        sdists.fetch(SDIST, settings)
    assert sdists.fetch(SDIST, {**settings, "extra-index-url": f"http://{good}/simple"}) == CONTENT


@pytest.mark.windows
def test_offline_folder(tmp_path, monkeypatch):
    folder = tmp_path / "部品 & (1)"
    folder.mkdir()
    with pytest.raises(sdists.BuildError, match=sdists.FOLDER_VARIABLE):
        sdists.fetch(SDIST, {"no-index": "1", "find-links": folder.as_uri()})
    (folder / SDIST.filename).write_bytes(CONTENT)
    assert sdists.fetch(SDIST, {"no-index": "1", "find-links": folder.as_uri()}) == CONTENT
    monkeypatch.setenv(sdists.FOLDER_VARIABLE, str(folder))
    assert sdists.fetch(SDIST, {"no-index": "1"}) == CONTENT


def test_pip_settings_come_from_its_file_then_its_variables(tmp_path, monkeypatch):
    pytest.importorskip("pip")
    config = tmp_path / "pip.ini"
    config.write_text("[global]\nproxy = a\nclient-cert = b\n[install]\nproxy = c\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(config))
    monkeypatch.delenv("PIP_PROXY", raising=False)
    monkeypatch.setenv("PIP_CLIENT_CERT", "d")
    settings = sdists.read_pip_settings()
    assert (settings["proxy"], settings["client-cert"]) == ("c", "d")


def test_a_repair_must_make_exactly_its_edits():
    files = {"a/x.py": "old old", "b/x.py": "old"}
    apply_repairs(files, [Repair("why", "a/*.py", "old", "new", edits=2)])
    assert files == {"a/x.py": "new new", "b/x.py": "old"}
    with pytest.raises(sdists.BuildError, match="0 edits instead of 1"):
        apply_repairs(files, [Repair("why", "a/*.py", "old", "new")])
