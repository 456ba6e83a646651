"""`privrec data inspect`, and `privrec data fetch` against a server on the loopback address."""

import gzip
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

from privrec.cli.data import app
from privrec.core.errors import InputError
from privrec.datasets import published


def privrec_data(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVREC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("PRIVREC_DATA_DIR", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            content = server.files.get(self.path)
            if content is None:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(content) + server.missing_bytes))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.missing_bytes = {}, [], 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def movielens(zipped):
    return zipped({"ml-1m/ratings.dat": "1::2::4::9\n", "ml-1m/movies.dat": "2::A (1995)::War\n"})


def test_inspect_prints_json(write):
    path = write("a.csv", "who,item,stars\na,x,4\nb,x,5\nb,y,\n")
    facts = json.loads(privrec_data("inspect", path, "--json", "--user-column", "who"))
    assert [facts[key] for key in ("users", "items", "interactions", "mean_rating")] == [
        2,
        1,
        2,
        4.5,
    ]
    assert facts["dropped"] == {"missing_rating": 1}


def test_inspect_prints_a_files_text_literally(write):
    items = write("items.csv", "item,title\nx,[bold]\x1b]0;owned\x07[/red]\n")
    output = privrec_data("inspect", write("a.csv", "user,item\n\x1b[2J,x\n"), "--items", items)
    assert r"[bold]\x1b]0;owned\x07[/red]" in output
    assert r"\x1b[2J" in output
    assert output.replace("\n", "").isprintable()


def test_fetch_verifies_caches_and_shows_the_licence(server, movielens, monkeypatch):
    with pytest.raises(InputError, match="privrec data fetch ml-1m"):
        privrec_data("inspect", "ml-1m")
    server.files["/ml-1m.zip"] = movielens
    monkeypatch.setitem(published._MOVIELENS_MD5, "ml-1m", hashlib.md5(movielens).hexdigest())
    output = privrec_data("fetch", "ml-1m", "--mirror", server.url)
    assert "GroupLens" in output and "checksum verified" in output
    assert "already here" in privrec_data("fetch", "ml-1m", "--mirror", server.url)
    assert server.requests == ["/ml-1m.zip"]
    assert json.loads(privrec_data("inspect", "ml-1m", "--json"))["interactions"] == 1


def test_fetch_brings_amazons_metadata_too(server):
    review = b'{"reviewerID": "u", "asin": "a", "overall": 5}'
    server.files["/categoryFilesSmall/Toys_5.json.gz"] = gzip.compress(review)
    server.files["/metaFiles2/meta_Toys.json.gz"] = gzip.compress(b'{"asin": "a", "brand": "b"}')
    assert "no checksum" in privrec_data("fetch", "amazon-2018-Toys", "--mirror", server.url)
    assert json.loads(privrec_data("inspect", "amazon-2018-Toys", "--json"))["tags"] == 1


@pytest.mark.parametrize(
    ("name", "content", "missing_bytes", "message"),
    [
        ("ml-1m", b"PK but not the publisher's", 0, "checksum"),
        ("ml-1m", None, 0, "HTTP 404"),
        ("ml-latest-small", b"PK cut short", 100, "could not be fetched"),
        ("ml-latest-small", b"<html>Sign in</html>", 0, "other than the archive"),
    ],
)
def test_a_failed_download_leaves_nothing(server, cache, name, content, missing_bytes, message):
    server.files[f"/{name}.zip"], server.missing_bytes = content, missing_bytes
    with pytest.raises(InputError, match=message) as caught:
        privrec_data("fetch", name, "--mirror", server.url)
    assert str(cache / "movielens" / f"{name}.zip") in str(caught.value)
    assert not any(path.is_file() for path in cache.rglob("*"))


def test_offline_it_says_where_to_put_the_file(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError, match=r"ConnectionError.*save it as .*ml-1m.zip"):
        privrec_data("fetch", "ml-1m", "--mirror", server.url)


def test_a_local_copy_needs_no_checksum(write, movielens, monkeypatch):
    monkeypatch.setenv("PRIVREC_DATA_DIR", str(write("mine/ml-1m.zip", movielens).parent))
    assert json.loads(privrec_data("inspect", "ml-1m", "--json"))["name"] == "ml-1m"


def test_sets_that_cannot_be_fetched(monkeypatch):
    monkeypatch.setattr("privrec.datasets.fetch._download", pytest.fail)
    with pytest.raises(InputError, match=r"by hand.*Yelp-JSON.zip"):
        privrec_data("fetch", "yelp")
    with pytest.raises(InputError, match="choose from ml-100k"):
        privrec_data("fetch", "amazon-2018-../up")
