import asyncio
import io
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

import batchline
from support import ROOT, says
from support.examples import download, serving

EXAMPLE = ROOT / "examples" / "images"
PHOTOS = {path.name: path.read_bytes() for path in (EXAMPLE / "photos").glob("*.jpg")}
CAT = Image.open(io.BytesIO(PHOTOS["cat.jpg"]))

# From timm's resnet18.a1_in1k on PyTorch. timm scales and then crops to whole pixels, where the
# example does both in one step, so the probabilities differ a little.
EXPECTED = {
    "cat.jpg": ([b"Egyptian cat", b"tabby"], [0.9675, 0.0154]),
    "coffee.jpg": ([b"espresso", b"consomme"], [0.9956, 0.0020]),
    "tripod.jpg": ([b"tripod", b"bow"], [0.9823, 0.0055]),
}

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module", autouse=True)
def downloaded():
    download(EXAMPLE)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with serving(EXAMPLE, tmp_path_factory.mktemp("images")) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    with batchline.Client(url) as client:
        yield client


def encode(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(client, data):
    return client.infer("preprocess", {"IMAGE": [data]})["PIXELS"]


def test_the_photos_get_the_labels_that_timm_gives(client):
    response = client.infer("classify", {"IMAGE": [PHOTOS[name] for name in EXPECTED]})
    labels, probabilities = zip(*EXPECTED.values(), strict=True)
    assert response["LABELS"][:, :2].tolist() == list(labels)
    assert np.abs(response["PROBABILITIES"][:, :2] - probabilities).max() < 0.01


def test_requests_sent_together_get_their_own_answers_and_a_bad_one_fails_alone(url):
    files = [*(PHOTOS[name] for name in EXPECTED), b"not an image"] * 6

    async def main():
        async with batchline.AsyncClient(url) as client:
            calls = (client.infer("classify", {"IMAGE": [data]}) for data in files)
            return await asyncio.gather(*calls, return_exceptions=True)

    answers = [
        type(answer) if isinstance(answer, Exception) else answer["LABELS"][0, 0]
        for answer in asyncio.run(main())
    ]
    assert answers == [b"Egyptian cat", b"espresso", b"tripod", batchline.InvalidRequest] * 6


def test_grey_of_either_depth_is_read_as_its_rgb_copy(client):
    grey = CAT.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    expected = pixels(client, encode(grey.convert("RGB")))
    assert np.array_equal(pixels(client, encode(grey)), expected)
    assert np.array_equal(pixels(client, encode(deep)), expected)


def test_transparent_parts_become_white(client):
    holed, patched, corner = CAT.convert("RGBA"), CAT.copy(), (0, 0, 200, 100)
    holed.paste((255, 0, 0, 0), corner)
    patched.paste("white", corner)
    assert np.array_equal(pixels(client, encode(holed)), pixels(client, encode(patched)))


def test_an_exif_orientation_is_applied(client):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # To be shown a quarter turn clockwise.
    sideways = encode(CAT.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95)
    assert np.abs(pixels(client, sideways) - pixels(client, PHOTOS["cat.jpg"])).mean() < 0.03


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (1, 5000)])
def test_any_shape_of_image_will_do(client, size):
    assert pixels(client, encode(Image.new("RGB", size))).shape == (1, 3, 224, 224)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        pytest.param(b"", "not an image", id="empty"),
        pytest.param(b"some text", "not an image", id="text"),
        pytest.param(encode(CAT, "PPM"), "JPEG, PNG", id="another format"),
        pytest.param(PHOTOS["cat.jpg"][:5000], "truncated", id="cut short"),
    ],
)
def test_bad_bytes_are_an_invalid_request(client, data, reason):
    with pytest.raises(batchline.InvalidRequest) as caught:
        client.infer("classify", {"IMAGE": [data]})
    says(caught, "IMAGE", reason)


def test_the_demo_labels_the_sample_photos():
    output = subprocess.check_output([sys.executable, EXAMPLE / "demo.py"], text=True)
    best = dict(re.findall(r"^(\S+): (\D+) \d", output, re.MULTILINE))
    assert best == {name: labels[0].decode() for name, (labels, _) in EXPECTED.items()}


def test_the_demo_takes_files_and_reports_those_it_cannot_read(tmp_path):
    (tmp_path / "pet.png").write_bytes(encode(CAT))
    (tmp_path / "notes.txt").write_text("not an image")
    command = [sys.executable, EXAMPLE / "demo.py", "pet.png", "notes.txt", "absent.jpg"]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    pet, notes, absent = done.stdout.strip().splitlines()
    says(pet, "pet.png: Egyptian cat")
    says(notes, "notes.txt: ", "not an image")
    says(absent, "absent.jpg: ", "No such file")
    assert done.returncode == 1
