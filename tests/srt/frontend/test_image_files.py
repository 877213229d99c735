"""Real files of every kind, bad ones, and where a file may come from."""

import io
import struct
import time

import numpy as np
import pytest
from PIL import ExifTags, Image

from radixlm_srt import RequestError, StartupError
from radixlm_srt.common import image_files
from radixlm_srt.common.image_files import as_file, read_picture
from radixlm_srt.frontend import image_sources
from radixlm_srt.frontend.image_sources import read_hosts
from radixlm_srt.text.chat_template import ChatTemplate
from seeing import data_url, file_of, hosting_images, picture

ORANGE = (250, 120, 10)
PLAIN = Image.new("RGB", (8, 4), ORANGE)
GREY_16 = Image.fromarray(np.full((4, 8), 100 * 257, np.uint16))


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        *[(file_of(PLAIN, form), ORANGE) for form in ("PNG", "JPEG", "WEBP", "GIF")],
        (file_of(PLAIN.convert("CMYK"), "JPEG"), ORANGE),
        (file_of(PLAIN.quantize()), ORANGE),
        (file_of(PLAIN, "GIF", save_all=True, append_images=[picture(0, 8, 4)]), ORANGE),
        (file_of(Image.new("L", (8, 4), 100)), (100,) * 3),
        (file_of(GREY_16), (100,) * 3),
        (file_of(Image.new("RGBA", (8, 4), (0, 0, 0, 0))), (255,) * 3),
        (file_of(Image.new("LA", (8, 4), (0, 128))), (127,) * 3),
        (file_of(PLAIN.quantize(), transparency=0), (255,) * 3),
    ],
    ids=range(12),
)
def test_every_kind_of_file_becomes_rgb(file, colour):
    read = read_picture(file)
    assert (read.mode, read.size) == ("RGB", (8, 4))
    assert read.getpixel((3, 2)) == pytest.approx(colour, abs=4)


def test_a_photo_is_read_upright():
    upright = picture(0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = file_of(upright.rotate(90, expand=True), exif=exif)
    assert read_picture(file).tobytes() == upright.tobytes()


def test_odd_exif_does_not_spoil_a_photo():
    upright = picture(0)
    turned = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    odd = file_of(upright.rotate(90, expand=True), exif=exif)
    opened = Image.open(io.BytesIO(odd))
    for file in (odd, as_file(opened), file_of(upright, exif=b"Exif\0\0nonsense")):
        assert read_picture(file).tobytes() == upright.tobytes()
    assert opened.size != upright.size  # The caller's own is left alone.


def test_a_picture_that_cannot_be_read_is_refused_with_its_cause():
    for dtype in (np.int32, np.float32):
        with pytest.raises(RequestError, match="no set white"):
            as_file(Image.fromarray(np.ones((4, 8), dtype)))
    with Image.open(io.BytesIO(file_of(PLAIN))) as closed:
        pass
    with pytest.raises(RequestError, match="cannot be read"):
        as_file(closed)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "not a PNG"),
        (file_of(PLAIN, "BMP"), "not a PNG"),
        (file_of(picture(0))[:200], "damaged"),
        (file_of(picture(0), "JPEG")[:-100], "damaged"),
        (file_of(Image.new("1", (100, 11))), "more than 1000 pixels"),
        (bytes(2**20 + 1), "over 1 MiB"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_with_its_cause(file, cause, monkeypatch):
    monkeypatch.setattr(image_files, "MAX_PIXELS", 1000)
    monkeypatch.setattr(image_files, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(RequestError, match=cause):
        read_picture(file)


def test_python_may_give_a_path_and_a_string_is_never_one(tmp_path):
    path = tmp_path / "plain.png"
    PLAIN.save(path)
    file = path.read_bytes()
    for source in (path, file, data_url(file), PLAIN):
        assert read_picture(image_sources.file_of(source, frozenset())).tobytes() == PLAIN.tobytes()
    for source in (str(path), path.as_uri()):
        with pytest.raises(RequestError, match="must begin with data:"):
            image_sources.file_of(source, frozenset())


def test_only_listed_hosts_are_fetched_from_even_by_a_redirect(image_host):
    listed = f"http://{image_host.name}"
    hosts = read_hosts(image_host.name)
    assert image_sources.file_of(f"{listed}/to//1.png", hosts) == file_of(picture(1))
    with hosting_images() as other:
        unlisted = f"http://{other.name}/1.png"
        for url in (unlisted, f"{listed}/to/{unlisted}", f"{listed}@{other.name}/1.png"):
            with pytest.raises(RequestError, match="not one of --image-hosts"):
                image_sources.file_of(url, hosts)
        with pytest.raises(RequestError, match="not one of"):  # A name alone has the usual ports.
            image_sources.file_of(unlisted, read_hosts("127.0.0.1"))
        assert other.asked == []


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/missing", "status 404"),
        ("/loop", "redirects more than"),
        ("/huge", "over 32 MiB"),
        ("/trickle", "no answer in"),
        ("/to/file:///plain.png", "must begin with"),
    ],
)
def test_a_host_that_misbehaves_is_given_up_on(path, cause, image_host, monkeypatch):
    if path == "/trickle":
        monkeypatch.setattr(image_sources, "FETCH_SECONDS", 0.2)
    began = time.monotonic()
    with pytest.raises(RequestError, match=cause):
        image_sources.file_of(f"http://{image_host.name}{path}", read_hosts(image_host.name))
    assert time.monotonic() - began < 5  # which the whole trickle would take


@pytest.mark.parametrize("listed", ["http://a.test", "a.test/b", "*.a.test", "a.test:x"])
def test_a_bad_list_of_hosts_is_refused(listed):
    with pytest.raises(StartupError, match="image_hosts"):
        read_hosts(listed)


def test_a_template_that_reads_only_parts_is_given_them():
    source = (
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    assert ChatTemplate(source, {}).render([{"role": "user", "content": "hi"}]) == "hi"
