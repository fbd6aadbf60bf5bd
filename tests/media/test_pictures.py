"""Pictures as phones and scanners save them, and the places that they may come from."""

import base64
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from plancha import RequestError
from plancha.media import sources
from plancha.media.pictures import Picture
from plancha.media.sources import MediaSources
from tests.support.vision import encoded, picture

UPRIGHT = picture(96, 64)
FILE = encoded(UPRIGHT)
# How a camera stores a picture that it gives each orientation.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def assert_looks_like(content, expected):
    found = Picture.read(content, 1 << 20)
    assert (found.width, found.height) == found.decode().size == expected.size
    assert (
        np.abs(np.asarray(found.decode(), float) - np.asarray(expected.convert("RGB"))).mean() < 5
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_is_turned_upright(kind, orientation):
    (exif := Image.Exif())[0x112] = orientation
    assert_looks_like(
        encoded(UPRIGHT.transpose(STORED[orientation]), kind, exif=exif, quality=95)
        if kind != "TIFF"
        else encoded(UPRIGHT.transpose(STORED[orientation]), kind, exif=exif),
        UPRIGHT,
    )


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("P", "GIF"), ("1", "TIFF"), ("RGB", "BMP"), ("LA", "PNG")],
)
def test_any_colours_become_rgb(mode, kind):
    assert_looks_like(encoded(image := UPRIGHT.convert(mode), kind), image)


def test_sixteen_bits_of_grey_keep_their_shades():
    grey = UPRIGHT.convert("L")
    assert_looks_like(encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
def test_what_is_transparent_is_white(kind):
    image, expected = Image.new("RGBA", (32, 32)), Image.new("RGB", (32, 32), "white")
    for each in (image, expected):
        each.paste("black", (0, 0, 16, 32))
    assert_looks_like(encoded(image, kind), expected)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "must be one of JPEG"),
        (encoded(UPRIGHT, "EPS"), "must be one of JPEG"),
        (FILE[:-200], "cannot be read"),
        (encoded(UPRIGHT, "JPEG")[:-200], "cannot be read"),
        (encoded(Image.new("1", (4000, 4000)))[:100], "4000 by 4000 pixels"),
    ],
    ids=lambda each: str(len(each)),
)
def test_a_bad_file_is_refused(content, complaint):
    with pytest.raises(RequestError, match=complaint):
        Picture.read(content, 1 << 20)


def test_base64_may_be_of_any_dialect():
    for text in (base64.encodebytes(FILE), base64.urlsafe_b64encode(FILE).rstrip(b"=")):
        assert MediaSources().read(f"DATA:image/png;base64,{text.decode()}") == FILE


@contextmanager
def host():
    """It has /image, and sends /to/URL on to that URL. Yields its port and the paths asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            is_moved = self.path.startswith(("/to/", "/loop"))
            self.send_response(302 if is_moved else 200 if self.path == "/image" else 404)
            self.send_header("location", self.path.removeprefix("/to/"))
            self.end_headers()
            self.wfile.write(FILE)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port, asked
        finally:
            server.shutdown()


def test_only_named_hosts_are_asked_even_through_a_redirect(monkeypatch):
    with host() as (port, asked):
        named, other = f"http://127.0.0.1:{port}", f"http://localhost:{port}"
        with pytest.raises(RequestError, match="allowed-media-domains"):
            MediaSources().read(f"{named}/image")
        allowed = MediaSources(["127.0.0.1"])
        for url in (
            f"{other}/image",
            f"http://127.0.0.1@localhost:{port}/image",
            f"{named}/to/{other}/image",
        ):
            with pytest.raises(RequestError, match="'localhost' is not among"):
                allowed.read(url)
        assert "/image" not in asked
        assert allowed.read(f"{named}/to/{named}/image") == FILE
        monkeypatch.setattr(sources, "MAX_BYTES", 100)
        for path, complaint in {
            "none": "404",
            "loop": "redirects more",
            "image": "at most 100 bytes",
        }.items():
            with pytest.raises(RequestError, match=complaint):
                allowed.read(f"{named}/{path}")


def test_only_files_within_the_named_folder_are_read(tmp_path):
    (folder := tmp_path / "open").mkdir()
    (folder / "a b.png").write_bytes(FILE)
    (secret := tmp_path / "open-not.png").write_bytes(FILE)
    (folder / "link.png").symlink_to(secret)
    with pytest.raises(RequestError, match="needs --allowed-local-media-path"):
        MediaSources().read((folder / "a b.png").as_uri())
    assert MediaSources(folder=folder).read((folder / "a b.png").as_uri()) == FILE
    for path in (secret, folder / "link.png", folder / "../open-not.png", folder / "none", folder):
        with pytest.raises(RequestError, match="not a file within"):
            MediaSources(folder=folder).read(f"file://{path}")
